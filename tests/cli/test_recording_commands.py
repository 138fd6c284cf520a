# ruff: noqa: F401, F811  (the imports from fake_gpu are fixtures)
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from gpt2lab import load
from gpt2lab.checkpoints.hub import Snapshot
from gpt2lab.measure.recorded.store import load_recording
from tests.measure.fake_gpu import NAME, fake_gpu, folders, recorder


def test_sweep(cli, fake_gpu):
    fake_gpu.microseconds = lambda trial: trial.variant.settings["THREADS"]
    words = "sweep", "gelu=naive", "--shape", "4096", "--parameter"
    result = cli(*words, "THREADS=256,128", "--json")
    assert result.status == 0 and result.json["best"] == {"THREADS": 128} and result.json["shape"]["N"] == 4096
    failed = cli(*words, "THREADS=2048")
    assert failed.status == 1 and "failed:" in failed.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gelu"], "OP=VARIANT"),
        (["gelu=naive", "--parameter", "THREADS"], "whole numbers"),
        (["gelu=naive", "--parameter", "THREADS=1", "--parameter", "THREADS=2"], "twice"),
        (["gelu=naive", "--shape", "huge"], "no shape named"),
    ],
)
def test_bad_sweeps(cli, words, message):
    result = cli("sweep", *words)
    assert result.status == 2 and message in result.err


def test_record_into_a_folder(cli, recorder, tmp_path):
    result = cli("record", tmp_path, "--op", "gelu", "--part", "kernels", "--json")
    assert result.status == 0 and result.json["path"] == str(tmp_path / "fake-h100.json")
    assert load_recording(result.json["path"]).gpu == NAME
    assert "Recorded 0 entries" in cli("record", tmp_path, "--op", "gelu", "--part", "kernels", "--stale-only").out

    recorder.microseconds = lambda trial: 1 / 0
    failed = cli("record", "--op", "gelu")
    assert failed.status == 1 and "Failed: benchmark of gelu/naive" in failed.err


def test_perplexity_joins_a_recording_with_no_gpu(cli, recorder, tmp_path, model_folder):
    path = cli("record", "--op", "gelu", "--json").json["path"]
    recorder.plug(False)
    (text := tmp_path / "words.txt").write_text(words := "A window hides the start of the text. " * 3)
    assert cli("record", path, "--part", "perplexity", "--text", text, "--model", model_folder).status == 0

    recording = load_recording()
    scored = {(each.window, each.sinks): each for each in recording.perplexities}
    expected = load(model_folder, "cpu").using(window=32, sinks=4).perplexity(words)
    assert scored[32, 4].perplexity == pytest.approx(expected, rel=1e-4)
    assert scored[32, 4].perplexity != scored[None, 0].perplexity
    assert (scored[32, 4].text, scored[32, 4].device) == ("words.txt", "cpu")
    assert recording.benchmarks and str(tmp_path) not in recording.path.read_text()


@pytest.fixture
def score(cli, recorder, tmp_path, model_folder):
    """Records the perplexity of some words, saved as FOLDER/test.txt."""
    path = cli("record", "--op", "gelu", "--part", "kernels", "--json").json["path"]
    recorder.plug(False)

    def run(folder, words, *flags, model=model_folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        (text := tmp_path / folder / "test.txt").write_text(words)
        outcome = cli("record", path, "--part", "perplexity", "--text", text, "--model", model, *flags)
        assert outcome.status == 0, outcome.err
        return outcome

    return run


def unwindowed():
    return {(it.model, it.text): it.perplexity for it in load_recording().perplexities if it.window is None}


def test_two_texts_of_one_name_are_two_entries(score, model_folder):
    score("a", "The first text.")
    assert "this one is test.txt (2)" in score("b", "Another's text.", "--stale-only").err
    assert "Recorded 0 entries" in score("c", "Another's text.", "--stale-only").out
    score("a", "The first text.")
    model = load(model_folder, "cpu")
    assert unwindowed() == {
        (model_folder.name, "test.txt"): pytest.approx(model.perplexity("The first text."), rel=1e-4),
        (model_folder.name, "test.txt (2)"): pytest.approx(model.perplexity("Another's text."), rel=1e-4),
    }


def test_two_models_of_one_name_are_two_entries(score, model_folder, tmp_path):
    other = shutil.copytree(model_folder, tmp_path / model_folder.name)
    tensors = load_file(model_folder / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, other / "model.safetensors")
    score("a", "One text.")
    score("a", "One text.", model=other)
    assert set(unwindowed()) == {(other.name, "test.txt"), (f"{other.name} (2)", "test.txt")}


def test_a_perplexity_with_no_hashes_is_replaced_by_its_own_text_alone(score):
    score("a", "The first text.")
    path, first = load_recording().path, unwindowed()
    content = json.loads(path.read_text())
    for entry in content["entries"]:
        entry["data"] = {name: value for name, value in entry["data"].items() if not name.endswith("_hash")}
    path.write_text(json.dumps(content))
    score("b", "Another's text.")
    both = unwindowed()
    assert first.items() < both.items()
    score("a", "The first text.")
    assert unwindowed() == both and all(each.text_hash for each in load_recording().perplexities)


def test_bench_passes_over_a_stray_file_and_fails_with_nothing_to_show(cli, recorder):
    good = load_recording(cli("record", "--op", "gelu", "--part", "kernels", "--json").json["path"]).path
    good.with_name("stray.json").write_text("{}")
    recorder.plug(False)
    with pytest.warns(UserWarning, match="stray.json"):
        shown, nothing, no_json = cli("bench", "gelu"), cli("bench", "residual"), cli("bench", "residual", "--json")
    assert shown.status == 0 and "gelu=vector" in shown.out
    assert nothing[:2] == no_json[:2] == (2, "") and "None of these kernels has a time" in nothing.err


def test_a_choice_of_which_nothing_can_run_is_an_error(cli, monkeypatch):
    monkeypatch.setattr("gpt2lab.cli.common.why_not_on", lambda variant, device: "It needs a newer card.")
    outcome = cli("check", "gelu", "--device", "emulator")
    assert outcome.status == 2 and "None of these kernels can run" in outcome.err


def test_a_recording_with_no_figures_gets_no_report(cli, recorder, tmp_path):
    pytest.importorskip("plotly")
    recorder.microseconds = lambda trial: 1 / 0
    cli("record", path := tmp_path / "empty.json", "--op", "gelu", "--part", "kernels")
    outcome = cli("report", tmp_path / "report.html", "--recording", path)
    assert outcome.status == 2 and "no figures" in outcome.err and not (tmp_path / "report.html").exists()


def test_fetch_asks_for_all_that_load_needs(cli, model_folder, tmp_path, monkeypatch):
    def download(snapshot, name):
        snapshot.folder.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(model_folder / name, snapshot.folder / name) if (model_folder / name).exists() else None

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(Snapshot, "latest", lambda repository, cache: Snapshot(repository, "a" * 40, cache))
    monkeypatch.setattr(Snapshot, "_download", download)
    folder = cli("fetch", "someone/tiny", "--json").json["path"]
    assert folder.startswith(str(tmp_path)) and load(folder, "cpu").tokenizer is not None


def test_fetch_of_no_model(cli, tmp_path):
    result = cli("fetch", tmp_path / "missing")
    assert result.status == 2 and "no model" in result.err
