# ruff: noqa: F401, F811  (the imports from fake_gpu are fixtures)
import pytest

from gpt2lab import load
from gpt2lab.measure._recordings import load_recording
from gpt2lab.model import _hub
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


def test_fetch_asks_for_all_that_load_needs(cli, model_folder, monkeypatch):
    asked = []

    def download(repository, name, cache):
        asked.append(name)
        return model_folder / name if (model_folder / name).exists() else None

    monkeypatch.setattr(_hub, "_cached", lambda *_: None)
    monkeypatch.setattr(_hub, "_downloaded", download)
    assert cli("fetch", "someone/tiny", "--json").json["path"] == str(model_folder)
    assert {"config.json", "vocab.json", "model.safetensors"} <= set(asked)


def test_fetch_of_no_model(cli, tmp_path):
    result = cli("fetch", tmp_path / "missing")
    assert result.status == 2 and "no model" in result.err
