from pathlib import Path

import pytest

from gpt2lab.runtime.detection import why_no_gpu

without_gpu = pytest.mark.skipif(not why_no_gpu(), reason="with a GPU, try also times the ladder and the model")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_new_states_the_layouts_and_never_overwrites(cli):
    assert cli("new", "attention", "--like", "flash")[:2] == (0, "my_flash.cu\n")
    assert "in  half  qkv[B * T][3 * H * D]" in Path("my_flash.cu").read_text()
    Path("my_flash.cu").write_text("my work")
    assert cli("new", "attention", "--like", "flash").status == 2
    assert Path("my_flash.cu").read_text() == "my work"


@pytest.mark.parametrize(
    "words",
    [
        ["new"],
        ["new", "--like", "naive"],
        ["new", "gelu", "--like", "fast"],
        ["new", "gelu", "--exercise", "01_baseline"],
        ["new", "gelu", "--like", "naive", "--output", "no/folder.cu"],
        ["try", "missing.cu"],
        ["try", __file__],
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, words):
    outcome = cli(*words)
    assert (outcome.status, outcome.err.count("\n"), list(Path().iterdir())) == (2, 1, [])


@without_gpu
def test_try_ranks_a_right_kernel_and_compares_the_model(cli):
    cli("new", "residual", "--like", "naive")
    outcome = cli("try", "my_naive.cu", "--json")
    assert outcome.status == 0
    assert {rung["variant"] for rung in outcome.json["ladder"]} == {"naive", "my_naive", "vector"}
    (own,) = [rung for rung in outcome.json["ladder"] if rung["variant"] == "my_naive"]
    assert own["benchmark"] is None
    assert outcome.json["comparison"]["mean_kl"] < 1e-5


@without_gpu
def test_try_says_when_no_model_uses_the_op(cli):
    cli("new", "adamw", "--like", "naive", "--output", "naive.cu")
    outcome = cli("try", "naive.cu")
    assert outcome.status == 0
    assert "adamw/my_naive in float32" in outcome.out
    assert "global sectors" in outcome.out
    assert "No model is compared" in outcome.err


@pytest.mark.parametrize(("new", "words"), [("0.6f", "elements are wrong"), ("half of", "does not compile")])
def test_try_exits_with_1_for_a_wrong_kernel(cli, new, words):
    cli("new", "gelu", "--like", "naive")
    edit("my_naive.cu", "0.5f", new)
    outcome = cli("try", "my_naive.cu")
    assert outcome.status == 1
    assert words in outcome.out


def test_an_exercise_is_graded_from_a_file(cli):
    cli("new", "--exercise", "01_baseline")
    assert cli("try", "01_baseline.cu").status == 1
    edit("01_baseline.cu", "k * N + n", "n * K + k")
    outcome = cli("try", "01_baseline.cu", "--json")
    assert (outcome.status, outcome.json["exercise"], outcome.json["passed"]) == (0, "01_baseline", True)


@pytest.mark.gpu
@pytest.mark.slow
def test_try_times_a_kernel_beside_its_parent(cli):
    cli("new", "residual", "--like", "naive")
    outcome = cli("try", "my_naive.cu", "--json")
    assert outcome.status == 0
    assert [rung["benchmark"]["origin"] for rung in outcome.json["ladder"]] == ["live"] * 3
    assert outcome.json["comparison"]["origin"] == "live"
