"""recording.json and winners.json were written by the first release, which had no Hopper kernels and no megakernel.

The recording is a part of the one that it shipped. Never write them again: users hold files like them.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import gpt2lab
from gpt2lab import measure
from gpt2lab.cli import main
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.stored.winners import save_winner, tuned

RECORDING, WINNERS = (Path(__file__).with_name(name) for name in ("recording.json", "winners.json"))
GPU = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def recording():
    return measure.load_recording(RECORDING)


def test_every_entry_of_the_recording_is_read(recording):
    entries = json.loads(RECORDING.read_text())["entries"]
    assert set(recording.results) - {("timeline", "graph decode 1x256")} == {(it["kind"], it["key"]) for it in entries}
    assert recording.ablation.fastest.decoder == "graph"
    assert recording.timelines["fastest decode 1x256"].parts == "launches"
    assert all(each.stale for each in recording.benchmarks if each.variant == "flash")


def test_its_shapes_gain_the_options_that_their_ops_have_gained(recording):
    results = [*recording.benchmarks, *recording.sweeps]
    assert results and all(each.shape == OPS[each.op].shape(each.shape) for each in results)


def test_its_perplexities_keep_their_names_and_values(recording):
    stored = [entry["data"] for entry in json.loads(RECORDING.read_text())["entries"] if entry["kind"] == "perplexity"]
    assert len(stored) == 8
    assert all(data.items() <= vars(read).items() for data, read in zip(stored, recording.perplexities, strict=True))


def test_the_views_draw_it(recording):
    views = pytest.importorskip("gpt2lab.views")
    figures = [
        views.ladder("gelu", recording=recording),
        views.timeline("fastest", "decode", recording=recording),
        views.timeline("graph", "decode", recording=recording),
        views.plot_ablation(recording.ablation),
        views.plot_interactions(recording.ablation),
        views.plot_perplexities(recording.perplexities),
        views.sweep_map(*recording.sweeps),
    ]
    assert all(figure.data for figure in figures)


def test_its_report_says_what_it_lacks(tmp_path):
    pytest.importorskip("gpt2lab.views")
    with mock.patch("gpt2lab.report.writer.draw", return_value={}):  # the stills take seconds
        assert main(["report", str(tmp_path / "report.html"), "--recording", str(RECORDING)]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "lacks the study of decode" in page and "lacks the ablation" not in page


def test_the_winner_of_a_changed_kernel_is_not_used_and_is_never_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT2LAB_DATA", str(tmp_path))
    (tmp_path / "winners").mkdir()
    shutil.copy(WINNERS, tmp_path / "winners" / "nvidia-h100-80gb-hbm3.json")
    flash = gpt2lab.variant("attention", "flash")
    assert tuned(flash, GPU, "float16") is flash

    path = save_winner(gpt2lab.variant("residual", "vector"), GPU, "float16", {"N": 1024})
    before, after = (json.loads(each.read_text())["winners"] for each in (WINNERS, path))
    assert all(after[key]["settings"] == winner["settings"] for key, winner in before.items())
