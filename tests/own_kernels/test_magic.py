from types import SimpleNamespace

import numpy as np
import pytest

import gpt2lab
from gpt2lab.runtime.detection import why_no_gpu

GELU = gpt2lab.variant("gelu", "naive")


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    """A real IPython shell. `run` gives what a cell displays, and `written` what a magic put in its place."""
    interactive = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = interactive.InteractiveShell(user_ns={})
    shown, written = [], []
    monkeypatch.setattr("gpt2lab.course.magic.display", shown.append)
    monkeypatch.setattr(shell, "set_next_input", lambda text, replace: replace and written.append(text))
    shell.run_line_magic("load_ext", "gpt2lab")

    def run(cell):
        shown.clear()
        shell.run_cell(cell).raise_error()
        return shown[0] if shown else None

    return SimpleNamespace(run=run, written=written, variables=shell.user_ns)


def test_a_written_cell_is_checked_ranked_and_runs_in_the_model(notebook):
    notebook.run("%kernel gelu --like naive --name own")
    shown = notebook.run(notebook.written[0])
    assert "gelu/own in float16 on the emulator passes" in shown.text
    assert ("each limit alone" in shown.markup) == ("By estimated time" in shown.text) == bool(why_no_gpu())
    assert ("needs a GPU" if why_no_gpu() else "By time it is number") in shown.text

    config = gpt2lab.Config(layers=1, heads=1, width=64, context=8, vocabulary=64)
    model = gpt2lab.random_model(config, device="emulator")
    mine = model.using(gelu=notebook.variables["own"])
    assert mine.plan.prefill["gelu"] == "own"
    np.testing.assert_array_equal(mine.logits([1, 2]), model.using(gelu="naive").logits([1, 2]))


def test_an_error_names_the_cells_line_and_stays_text(notebook):
    notebook.variables["mine"] = GELU
    cell = "%%kernel gelu --like naive\n" + GELU.source.replace("float value =", "float value = oops /* <b> */ +")
    line = next(number for number, text in enumerate(cell.splitlines(), 1) if "oops" in text)
    shown = notebook.run(cell)
    assert f'gelu/mine.cu({line}): error: identifier "oops"' in shown.text
    assert "&lt;b&gt;" in shown.markup
    assert "<b>" not in shown.markup
    assert "mine" not in notebook.variables


def test_blank_lines_above_the_magic_count(notebook):
    assert "mine.cu(4): error" in notebook.run("\n\n%%kernel gelu --like naive\nnot CUDA").text


def test_a_starter_never_replaces_other_code(notebook):
    shown = notebook.run("keep = 1\n%kernel gelu --like naive")
    assert not notebook.written
    assert shown.text.startswith("%%kernel gelu --like naive\n") and "alone in a cell" in shown.text


@pytest.mark.parametrize("name", ["model", "print"])
def test_a_kernel_replaces_nothing_but_a_kernel(notebook, name):
    from IPython.core.error import UsageError

    notebook.variables["model"] = held = object()
    with pytest.raises(UsageError, match=f"name {name} is taken"):
        notebook.run(f"%%kernel gelu --like naive --name {name}\n{GELU.source}")
    assert notebook.variables["model"] is held


def test_an_exercise_cell_is_graded(notebook):
    notebook.run("%kernel --exercise 01_baseline")
    assert "not yet" in notebook.run(notebook.written[0]).text
    assert "01_baseline: passed" in notebook.run(notebook.written[0].replace("k * N + n", "n * K + k")).text


def test_a_bad_first_line_is_a_usage_error(notebook):
    from IPython.core.error import UsageError

    with pytest.raises(UsageError, match="no variant named"):
        notebook.run("%%kernel gelu --like {nothing}\nint x;")
