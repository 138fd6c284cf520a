"""The lab with no NVRTC, as on a Mac."""

import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import gpt2lab
from gpt2lab import KernelError, LabError, measure
from gpt2lab.files import KERNELS, NOTEBOOKS
from gpt2lab.runtime import compiler, shipped
from gpt2lab.runtime.source_text import code_lines
from gpt2lab.runtime.toolkit import nvrtc_version

PADDED = gpt2lab.variant("matmul", "padded")


@pytest.fixture
def hide_nvrtc(monkeypatch):
    def hide():
        compiler._compile.cache_clear()
        for module in compiler, shipped:
            monkeypatch.setattr(module, "why_no_compiler", lambda: "NVRTC is missing. Run: the command")
        monkeypatch.setattr(compiler, "compiled_outputs", None)

    yield hide
    compiler._compile.cache_clear()


@pytest.fixture
def bare_environment(tmp_path):
    """For a process in which NVIDIA's packages cannot be imported."""
    (tmp_path / "cuda.py").write_text("")
    paths = [str(tmp_path), str(KERNELS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GPT2LAB_CACHE": str(tmp_path / "cache")}


@pytest.fixture(scope="module")
def fresh():
    """Stale PTX is for `make release-check` to refuse."""
    command = [sys.executable, "-m", "scripts.ship_ptx", "--check"]
    finished = subprocess.run(command, cwd=KERNELS.parent, capture_output=True, text=True)
    if finished.stderr.startswith("The shipped PTX is stale"):
        pytest.skip(finished.stderr.strip())
    assert finished.returncode == 0, finished.stderr


def test_it_is_small_and_names_no_folder(fresh):
    entries = shipped.contents()["kernels"].values()
    files = {name for entry in entries for _, _, name in shipped._FILE.findall(entry.get("ptx", ""))}
    assert shipped.FILE.stat().st_size < 2_000_000
    assert "common/pack.cuh" in files
    assert [name for name in files if "/" in name and not (KERNELS / name).is_file()] == []


def test_it_gives_what_the_compiler_gives(fresh, hide_nvrtc):
    if "{}.{}".format(*nvrtc_version()) != shipped.contents()["nvrtc"]:
        pytest.skip("another version of NVRTC makes other code")

    def facts():
        variant = gpt2lab.variant("matmul", "mma")  # its lines lie in several headers
        return gpt2lab.traffic(variant, "emulator"), str(measure.resources(variant, architecture="sm_90a"))

    compiled = facts()
    hide_nvrtc()
    assert compiled[0].lines
    assert facts() == compiled


def test_comments_and_a_name_are_no_edit_and_lines_move_with_them(fresh, hide_nvrtc):
    hide_nvrtc()
    noted = PADDED.replace(name="mine", source="/* two\n lines */\n\n" + PADDED.source.replace(";\n", ";  // so\n"))
    before, after = (gpt2lab.traffic(each, "emulator", shape=(32, 32, 32)).lines for each in (PADDED, noted))
    assert before
    assert [(each.file, each.line) for each in after] == [("matmul/mine.cu", each.line + 3) for each in before]


@pytest.mark.parametrize("change", [{"source": PADDED.source.replace("0.0f", "1.0f")}, {"PAD": 3}])
def test_an_edit_says_what_it_needs_and_is_no_verdict(hide_nvrtc, change):
    hide_nvrtc()
    with pytest.raises(LabError, match=r"no PTX for matmul/padded\.cu.*needs NVRTC.*Run: the command") as error:
        gpt2lab.check(PADDED.replace(**change), "emulator")
    assert not isinstance(error.value, KernelError)


def test_a_starter_is_graded(fresh, hide_nvrtc):
    hide_nvrtc()
    exercise = gpt2lab.exercise("06_bank_conflicts")
    assert "OVER the budget" in exercise.grade(exercise.variant).message


def test_a_mistake_on_show_keeps_its_message_for_its_own_text_alone(hide_nvrtc, monkeypatch):
    request = shipped.Request("int x = y;", "f", "compute_80", "a.cu", (), {})
    entry = shipped.failure_for(request, KernelError("a.cu(1): y is undefined"))
    monkeypatch.setattr(shipped, "contents", lambda: {"kernels": {request.key: entry}})
    hide_nvrtc()
    with pytest.raises(KernelError, match="y is undefined"):
        compiler.compile_kernel("int x = y;", "f", "compute_80", "a.cu", {})
    with pytest.raises(LabError, match="needs NVRTC"):
        compiler.compile_kernel("\nint x = y;", "f", "compute_80", "a.cu", {})


def test_a_damaged_file_is_named(monkeypatch, tmp_path):
    (tmp_path / "cut.xz").write_bytes(shipped.FILE.read_bytes()[:1000])
    monkeypatch.setattr(shipped, "FILE", tmp_path / "cut.xz")
    with pytest.raises(LabError, match=r"cut\.xz, is missing or damaged"):
        shipped.contents.__wrapped__()


def test_only_real_comments_are_dropped():
    assert code_lines('a("//");  // b\n\n  c /* d\n */ e\n// f \\\ng') == {1: 'a("//");', 3: "c", 4: "e"}


def test_doctor_names_the_extra_and_still_emulates(fresh, bare_environment):
    command = [sys.executable, "-m", "gpt2lab", "doctor"]
    lines = subprocess.run(command, env=bare_environment, capture_output=True, text=True).stdout.splitlines()
    found = {line.split()[1]: line for line in lines}
    assert found["compiler"].startswith("missing")
    assert ("macOS" if sys.platform == "darwin" else " install ") in found["compiler"]
    assert found["emulator"].startswith("ok")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["04_memory_hints", "12_sweeps", "17_your_own_kernel"])
def test_the_notebooks_that_compile_most_run_and_ask_for_nothing(fresh, name, bare_environment):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("assert gpt2lab.runtime.toolkit.why_no_compiler()"))
    NotebookClient(notebook, timeout=600).execute(env=bare_environment)
    assert "ships no PTX" not in nbformat.writes(notebook)  # a widget or a grade would show it, and not raise it
