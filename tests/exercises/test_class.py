"""`gpt2lab grade` on hand-ins as they really come, and a teacher's own exercises."""

import csv
import json
import os

import pytest

import gpt2lab
from gpt2lab.cli import main
from gpt2lab.course.classroom import gradebook
from gpt2lab.course.classroom.gradebook import Row, as_csv
from gpt2lab.course.classroom.handins import find_hand_ins
from gpt2lab.course.includes import confined

EXERCISES = """
[week_1]
title = "Add"
task = "Add the branch to x."
op = "residual"
precision = "float32"
shapes = [{ N = 256 }]

[[week_1.steps]]
goal = "It is right for one block."

[[week_1.steps]]
goal = "It is right for any length."
points = 2
shapes = [{ N = 300 }]
"""
FIRST = "// gpt2lab: --exercise week_1\n"
BODY = """// gpt2lab: launch add<<<ceil(N / 256), 256>>>
__global__ void add(float* x, const float* branch, size_t N) {
  size_t i = blockIdx.x * 256 + threadIdx.x;  // größer als N?
  if (i < N) x[i] += branch[i];
}
"""
RIGHT = FIRST + BODY
SECRET = "the_teachers_own_words"


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def room(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"private.toml": EXERCISES, "secret.cuh": SECRET})
    (tmp_path / "class").mkdir()
    return tmp_path / "class"


@pytest.fixture
def grade(room, capsys):
    def run(files, *options):
        write(room, files)
        assert (
            main(["grade", "class", "--exercises", "private.toml", "--csv", "book.csv", "--jobs", "1", *options]) == 0
        )
        with (room.parent / "book.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        assert SECRET not in str(rows) + str(capsys.readouterr())
        return {row["student"]: row for row in reversed(rows)}

    return run


def found(*paths):
    return {each.student: each for each in find_hand_ins(paths, ["week_1"])}


def test_a_class_gets_a_gradebook(grade, room):
    cell = f"%%kernel --exercise week_1\n{BODY}"
    rows = grade(
        {
            "ana/work/add.cu": RIGHT.replace("__global__", '#include "own.cuh"\n__global__').replace("256 +", "SIZE +"),
            "ana/work/own.cuh": "#define SIZE 256",
            "ben.ipynb": notebook("open('ran', 'w')", cell, cell.replace("+=", "-=")),
            "=cy.cu": RIGHT.replace("if (i < N)", "").encode("cp1252"),
            "di/notes.pdf": "",
            "ed.ipynb": notebook(cell)[:50],
        }
    )
    assert {name: row["points"] for name, row in rows.items()} == {
        "'=cy": "1",
        "ana": "3",
        "ben": "3",
        "di": "",
        "ed": "",
    }
    assert (rows["ben"]["file"], rows["ben"]["out_of"], rows["ben"]["passed"]) == ("ben.ipynb, cell 2", "3", "True")
    assert "Step 2: At N=300" in rows["'=cy"]["remark"] and "at byte 1200" in rows["'=cy"]["message"]
    assert "No answer" in rows["di"]["remark"] and "not valid JSON" in rows["ed"]["remark"]
    assert not list(room.parent.rglob("ran"))


def test_every_answer_counts_until_a_students_time_is_used_up(grade, monkeypatch):
    def run(answer, **_):
        seconds, passed = 60 if "slow" in answer.place else 1, answer.source == RIGHT
        return {"passed": passed, "points": 3 * passed, "remark": "Wrong.", "seconds": seconds}

    monkeypatch.setattr(gradebook, "run_limited", run)
    tries = {"final.cu": RIGHT} | {f"try{number}.cu": RIGHT + f"// {number}" for number in range(8)}
    files = {f"{student}/{name}": text for student in ("al", "slow") for name, text in tries.items()}
    rows = grade(files | {"section/bo/a.cu": RIGHT, "section/cy/a.cu": RIGHT})
    assert (rows["al"]["points"], rows["al"]["file"]) == ("3", "al/final.cu")
    assert rows["slow"]["remark"] == "Time ran out after the last 6 of 9 answers. Wrong."
    assert "2 folders" in rows["section"]["remark"]


def test_a_notebook_may_write_its_own_header(grade):
    cell = "%%kernel --exercise week_1\n" + '#include "own/size.cuh"\n' + BODY.replace("256 +", "SIZE +")
    assert grade({"al.ipynb": notebook("%%writefile own/size.cuh\n#define SIZE 256", cell)})["al"]["points"] == "3"


def test_a_limit_costs_one_answer_its_later_steps(grade):
    endless = RIGHT.replace("  if (i < N)", "  while (N > 256) x[i % N] += 1;\n  if (i < N)").replace(
        "float* x", "volatile float* x"
    )
    huge = RIGHT + "// gpt2lab: scratch float hoard[N][1000000]\n"
    rows = grade(
        {"a.cu": endless.replace("x[i % N]", "if (i == 0) x[0]"), "b.cu": huge}, "--seconds", "4", "--megabytes", "400"
    )
    assert (rows["a"]["points"], rows["b"]["points"]) == ("1", "0")
    assert "4 s of CPU time" in rows["a"]["remark"] and "400 MB" in rows["b"]["remark"]


def test_no_other_file_gets_into_a_message(grade, room):
    write(room, {"bo.cuh": SECRET, "cy/own.cuh": f'#include "{room.parent}/secret.cuh"', "di/a.txt": ""})
    (room / "di" / "own.cuh").symlink_to(room.parent / "secret.cuh")
    including = RIGHT + '#include "own.cuh"\n'
    rows = grade(
        {
            "al.cu": RIGHT + '#include "bo.cuh"\n',
            "cy/a.cu": including,
            "di/a.cu": including,
            "ed/a.cu": RIGHT + '#include "secret.cuh"\n',
        }
    )
    reasons = {"al": "other students' files", "cy": "another file", "di": "a link", "ed": "cannot open"}
    assert all(words in rows[name]["message"] and rows[name]["points"] == "0" for name, words in reasons.items()), rows


def test_an_answer_cannot_bring_its_own_exercise(grade):
    easy = EXERCISES.replace("N = 300", "N = 512")
    cheat = RIGHT.replace("week_1", "week_1 --exercises easy.toml").replace("if (i < N)", "")
    assert grade({"al/a.cu": cheat, "al/easy.toml": easy})["al"]["points"] == "1"


@pytest.mark.parametrize(
    "text",
    [
        '#include "/etc/x"',
        "#include <../../x>",
        '#include "common/../../x"',
        r'#include "C:\x"',
        '#include "~/x"',
        '#include ".. /x"',
        '#include " /x"',
        '#include "a/ ../x"',
        '#include "a .. /x"',
        '#define X "/x"\n#include X',
        '%:include "/x"',
        '??=include "/x"',
        '#inc\\\nlude "/x"',
        '#inc\\ \nlude "/x"',
        '# /* a\n b */ include "/x"',
        '\f#\vinclude "/x"',
        '#include_next "x"',
        '#import "/x"',
        '#embed "x"',
        '#line 1 "/x"',
        '# 1 "/x"',
        '#if __has_include("/x")',
        'asm(".include \\"/x\\"");',
        'auto a = R"(")"; /* " \n */ #include "/x"',
        'auto a = R"(")"; auto b = "\'"; char c = \'"\'; #/*"*/include "/x"',
        "#include <thrust/iterator/detail/host_system_tag.h>",
        '#include "./cute/numeric/int.hpp"',
    ],
)
def test_a_directive_that_could_reach_another_file_is_refused(text):
    with pytest.raises(gpt2lab.LabError, match=r"another file|without CUB"):
        confined(text, "a.cu")


def test_a_headers_name_may_have_spaces():
    assert confined('#include "my lab/utils (1).cuh"', "a.cu")[1] == ["my lab/utils (1).cuh"]


def test_what_only_looks_like_a_directive_is_harmless():
    text = '#include <cuda_fp16.h> // ../x\n/*\n#include "/x"\n*/\n#define A(n) a ## 1\n  # include "common/pack.cuh"\n'
    code, headers = confined(text, "a.cu")
    assert headers == ["cuda_fp16.h", "common/pack.cuh"]
    assert "/x" not in code and code.count("\n") == text.count("\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252", "mac_roman"])
def test_a_file_is_read_however_it_was_saved(room, encoding):
    write(room, {"al.CU": RIGHT.replace("\n", "\r\n").encode(encoding)})
    (answer,) = found(room)["al"].answers
    assert answer.source.startswith(FIRST) and answer.source.endswith("branch[i];\n}\n")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.ipynb", "", "not valid JSON"),
        ("a.ipynb", "[" * 100_000, "not valid JSON"),
        ("a.ipynb", '{"cells": [{"cell_type": "code", "source": [1]}]}', "no notebook"),
        ("a.ipynb", "[]", "no notebook"),
        ("a.ipynb", notebook("%%kernel --exercise week_9\n"), "no exercise of that name"),
        ("a.cu", b"\x7fELF\1\1\0\0\0", "no text"),
        ("a.cu", RIGHT + " " * 200_000, "may have 200,000"),
        ("a.zip", "", "Unpack"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_and_the_others_are_read(room, name, content, words):
    write(room, {f"al/{name}": content, "al/z.cu": RIGHT})
    hand_in = found(room)["al"]
    assert len(hand_in.answers) == 1
    assert hand_in.problems[0][0].startswith(f"al/{name}") and words in hand_in.problems[0][1]


def test_links_and_pipes_are_not_opened(room):
    write(room, {"al/a.cu": RIGHT, "bo/b.txt": ""})
    (room / "bo" / "a.cu").symlink_to(room / "al" / "a.cu")
    (room / "bo" / "more").symlink_to(room / "al")
    (room / "cy").symlink_to(room / "al")
    os.mkfifo(room / "bo" / "pipe.cu")
    for hand_ins in found(room), found(*room.iterdir()):
        assert [len(each.answers) for each in hand_ins.values() if each.answers] == [1]
        assert sum("not followed" in why for each in hand_ins.values() for _, why in each.problems) == 4


def test_two_students_are_never_taken_for_one(room):
    write(room, dict.fromkeys(["a/al/x.cu", "a/bo.cu", "a/.ipynb_checkpoints/x.cu", "b/al/x.cu"], RIGHT))
    write(room, dict.fromkeys(["c/cy/week_1.cu", "c/di/week_1.cu"], RIGHT))
    assert list(found(room / "a")) == ["al", "bo"]
    assert list(found(room / "a", room / "b")) == ["a/al", "a/bo", "b/al"]
    assert list(found(room / "c")) == list(found(*(room / "c").iterdir())) == ["cy", "di"]
    assert list(found(*(room / "c").glob("*/*.cu"))) == ["cy", "di"]


def test_no_cell_can_run_as_a_formula():
    names = ["=1+1", "+1", "-1", "@SUM(1)", " =1", "a;=1", "Zoë O'Neil-Smith"]
    text = as_csv([Row(student=name, remark="x\n=1") for name in names]).decode("utf-8-sig")
    rows = list(csv.DictReader(text.splitlines(True)))
    assert [row["student"] for row in rows] == ["'=1+1", "'+1", "'-1", "'@SUM(1)", "' =1", "a;'=1", names[-1]]
    assert rows[0]["remark"] == "x\n'=1"


def test_a_name_cannot_steer_the_terminal(grade):
    assert list(grade({"a\x1b[2J\n\udce9/notes.txt": ""})) == [r"a\x1b[2J\n\udce9"]


def test_a_name_keeps_its_spaces_and_joiners(grade):
    names = ["山田\u3000太郎", "Le\u00a0Guin", "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627"]
    rows = grade({f"{name}/notes.txt": "" for name in [*names, "\u3000=1"]})
    assert rows.keys() == {*names, "'\u3000=1"}


def test_a_gradebook_is_never_written_over(room, capsys):
    write(room.parent, {"book.csv": "marks", "class/al.cu": RIGHT})
    assert main(["grade", "class", "--csv", "book.csv"]) == 2
    assert "exists" in capsys.readouterr().err and (room.parent / "book.csv").read_text() == "marks"


@pytest.mark.parametrize("arguments", [["x" * 300], ["class", "--csv", "x" * 300 + "/book.csv"]], ids=["in", "out"])
def test_a_path_that_cannot_be_looked_at_is_named(room, capsys, arguments):
    assert main(["grade", *arguments]) == 2
    assert "Cannot" in capsys.readouterr().err


def test_a_teacher_hands_out_a_starter_and_tries_an_answer(room, capsys):
    assert main(["new", "--exercise", "week_1", "--exercises", "private.toml"]) == 0
    starter = (room.parent / "week_1.cu").read_text()
    assert starter.startswith(FIRST) and "Add the branch to x." in starter and "300" not in starter
    write(room, {"a.cu": RIGHT, "b.cu": RIGHT.replace("week_1", "week_1 --exercises ../private.toml")})
    assert main(["try", "week_1.cu", "--exercises", "private.toml"]) == 1
    assert main(["try", "class/a.cu", "--exercises", "private.toml"]) == main(["try", "class/b.cu"]) == 0
    assert gpt2lab.exercise("week_1", exercises="private.toml").points == 3


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("points = 2", "ponts = 2", "unknown field `ponts`"),
        ("points = 2", "budget = { sectors = 1 }", "no count 'sectors'"),
        ("N = 300", "M = 300", "has no 'M'"),
        ('"residual"', '"add"', "add"),
        ('"float32"', '"float64"', "no precision"),
        ('op = "', 'source = "a.cu"\nop = "', "name one with `like`"),
        ("N = 300", "N = 3_000_000_000", "too large to emulate"),
        ("points = 2", "budget = { threads = 1 }\nat_least = { threads = 5 }", "can be at most 1"),
        ("points = 2", "at_least = { copied_percent = 750 }", "can be at most 100"),
        ("points = 2", 'budget = { "instructions:atomicAdd" = 0 }', "no count"),
        ("points = 2", 'budget = { "instructions:shuffle" = 0 }', "no instruction"),
        ("points = 2", 'budget = { "instructions:ld.gobal" = 0 }', "mean .global"),
        ('op = "', 'min_arch = 800\nop = "', "no card of sm_800"),
        ('op = "', 'includes = ["reduce.h"]\nop = "', "reduce.h is none"),
        ('op = "', 'like = "naive"\nsettings = { name = 1 }\nop = "', "name is none"),
        ('op = "', 'like = "naive"\nlaunch = { grid = "Q" }\nop = "', "uses Q"),
        ("[week_1]", "[week_1", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_teachers_file_is_named(room, old, new, words):
    write(room.parent, {"private.toml": EXERCISES.replace(old, new)})
    with pytest.raises(gpt2lab.LabError, match=f"private.toml.*{words}"):
        gpt2lab.exercise("week_1", "private.toml")
