"""A row for each student's best answer to each exercise, and for each file that gave none."""

import csv
import io
import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from gpt2lab.course.classroom.handins import Answer, HandIn, find_hand_ins
from gpt2lab.course.classroom.limited import Limits, run_limited
from gpt2lab.course.contract import MARK
from gpt2lab.course.declarations import declarations, read_declarations
from gpt2lab.course.exercises import exercise
from gpt2lab.errors import LabError
from gpt2lab.measure.progress import with_progress
from gpt2lab.runtime.toolkit import why_no_compiler

_SHARED_LIMITS = 5  # one student's answers to one exercise share so many times the CPU time of one answer
_LONGEST_MESSAGE = 4000
# Where a spreadsheet may begin a cell, whichever separator it expects, and what it would then run.
_FORMULA = re.compile(r"(^|[;\n])(?=(?:[^\S\n]|\")*[-=+@\uff0d\uff1d\uff0b\uff20])")
_JOINERS = "\u200c\u200d"  # Persian and Indic names are spelled with them

Result = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Row:
    student: str
    exercise: str = ""  # empty, like the points, if the row is about a file that gave no answer
    points: int | None = None
    out_of: int | None = None
    passed: bool = False
    shipped: str = ""  # the lab's kernel that the answer is a copy of
    remark: str  # in short, what is missing
    file: str = ""
    message: str = ""


def grade_class(paths: Sequence[Path], exercises: Path | None, limits: Limits, jobs: int) -> list[Row]:
    if reason := why_no_compiler():
        raise LabError(f"Answers must be compiled. {reason}")
    own = {} if exercises is None else read_declarations(exercises)
    points = {name: exercise(name, exercises).points for name in own}  # a fault in the file shows before any grading
    starters = [exercises.parent / each.source for each in own.values() if exercises and each.source]
    hand_ins = find_hand_ins(paths, {*declarations(), *own}, [*filter(None, [exercises]), *starters])
    if not hand_ins:
        raise LabError(f"There is no hand-in in {', '.join(map(str, paths))}.")
    for name in {answer.exercise for each in hand_ins for answer in each.answers} - points.keys():
        points[name] = exercise(name).points

    cancelled, pool = threading.Event(), ThreadPoolExecutor(jobs)
    run = partial(run_limited, exercises=exercises, limits=limits, cancelled=cancelled)
    try:
        results = {
            (hand_in.student, name): pool.submit(_best_row, hand_in.student, attempts, points[name], run, limits)
            for hand_in in hand_ins
            for name, attempts in sorted(_attempts(hand_in).items())
        }
        for result in with_progress(list(results.values()), "grading", True):
            result.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)

    rows = []
    for hand_in in hand_ins:
        rows += [results[hand_in.student, name].result() for name in sorted(_attempts(hand_in))]
        rows += _other_rows(hand_in)
    return rows


def as_csv(rows: Sequence[Row]) -> bytes:
    """With a byte order mark, by which Excel knows UTF-8. An apostrophe goes before what would run as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(each.name for each in fields(Row))
    for row in rows:
        writer.writerow(_FORMULA.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in astuple(row))
    return text.getvalue().encode("utf-8-sig")


def _attempts(hand_in: HandIn) -> dict[str, list[Answer]]:
    """The different answers to each exercise, the last one first."""
    attempts: dict[str, dict[tuple[str, Path], Answer]] = {}
    for answer in reversed(hand_in.answers):
        attempts.setdefault(answer.exercise, {}).setdefault((answer.source, answer.file.parent), answer)
    return {name: list(answers.values()) for name, answers in attempts.items()}


def _best_row(
    student: str, attempts: Sequence[Answer], out_of: int, run: Callable[[Answer], Result], limits: Limits
) -> Row:
    """Grades them until one passes, or their time is used up."""
    graded: list[tuple[Answer, Result]] = []
    for answer in attempts:
        graded.append((answer, result := run(answer)))
        if result.get("passed") or sum(each["seconds"] for _, each in graded) > _SHARED_LIMITS * limits.seconds:
            break
    answer, result = max(graded, key=lambda each: (each[1].get("points", 0), each[1].get("passed", 0)))
    stopped, passed = result.get("stopped", ""), result.get("passed", False)
    notes = []
    if len(graded) < len(attempts) and not passed:
        notes.append(f"Time ran out after the last {len(graded)} of {len(attempts)} answers.")
    if (folders := len({each.file.parent for each in attempts})) > 1:
        notes.append(f"Answers in {folders} folders were taken for one student's.")
    among = f"This is the best of {len(attempts)} different answers." if len(attempts) > 1 else ""
    parts = [stopped, result.get("message", ""), *(notes or [among])]
    remark = " ".join(notes if passed else [*notes, stopped or result["remark"]])
    return Row(
        student=_printable(student),
        exercise=answer.exercise,
        points=result.get("points", 0),
        out_of=out_of,
        passed=passed,
        shipped=result.get("shipped") or "",
        remark=_printable(remark.partition("\n")[0][:300]),
        file=_printable(answer.place),
        message="\n".join(map(_printable, "\n".join(filter(None, parts))[:_LONGEST_MESSAGE].split("\n"))),
    )


def _other_rows(hand_in: HandIn) -> list[Row]:
    problems = list(hand_in.problems)
    if hand_in.unmarked:
        others = f" and {len(hand_in.unmarked) - 1} more" * (len(hand_in.unmarked) > 1)
        problems.append((hand_in.unmarked[0] + others, f"No line such as `{MARK} --exercise NAME` names an exercise."))
    if not (problems or hand_in.answers):
        problems.append(("", "No answer was found: no .cu file, and no `%%kernel --exercise NAME` cell."))
    student = _printable(hand_in.student)
    return [Row(student=student, file=_printable(place), remark=_printable(why)) for place, why in problems]


def _printable(text: str) -> str:
    """A terminal would obey a control character, and a file's name need not be Unicode. Both are spelled out."""
    return "".join(
        each if each.isprintable() or each in _JOINERS or unicodedata.category(each) == "Zs" else ascii(each)[1:-1]
        for each in text
    )
