from dataclasses import replace

import pytest

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.measure.recorded.store import load_recording
from tests.measure.fake_gpu import folders
from tests.views.recorded import live, recorded, recording_file

__all__ = ["folders", "live", "recorded", "recording_file"]

PADDED = gpt2lab.variant("matmul", "padded")


def test_source_has_every_line_and_keeps_markup_as_text():
    mine = PADDED.replace(name="<i>", source=PADDED.source + "/* <script>\nalert(1) */\n")
    shown = views.source(mine)
    assert [line[7:] for line in shown.text.splitlines()[1:]] == mine.source.splitlines()
    assert "<script>" not in shown.markup and "<i>" not in shown.markup and "&lt;script&gt;" in shown.markup


def test_diff_is_against_the_parent_or_for_an_edit_the_shipped_kernel():
    assert "+   __shared__ float w_tile[TILE][TILE + PAD];" in views.diff(PADDED).text
    edited = views.diff(PADDED.replace(source=PADDED.source + "// more\n")).text
    assert [line[5:] for line in edited.splitlines()[1:] if line[5] in "+-"] == ["+ // more"]
    assert "are the same" in views.diff(PADDED, against=PADDED).text


def test_a_ladder_shows_each_rung_over_the_first(recorded):
    figure = views.ladder("layernorm")
    assert figure.layout.yaxis.ticktext == ("<b>layernorm</b>", "naive", "block", "warp", "constant")
    assert figure.data[0].x == pytest.approx([1, 4 / 3, 2, 4], rel=1e-3)
    assert "constant is 4.00" in figure.layout.title.text and "recorded" in figure.layout.title.subtitle.text
    assert {"matmul", "attention", "adamw"} < {trace.name for trace in views.ladder().data}


def test_a_ladder_whose_first_rung_wins_says_so(live, monkeypatch):
    timed = load_recording().benchmark(gpt2lab.variant("gelu", "naive"))
    monkeypatch.setattr("gpt2lab.measure.sources.time_case", lambda case: replace(timed, variant=case.variant.name))
    assert "no later rung is over 2% faster than gelu/naive" in views.ladder("gelu").layout.title.text


def test_a_live_ladder_and_roofline_leave_out_what_the_card_cannot_run(live):
    assert "pipelined (fp16)" not in views.ladder("matmul").layout.yaxis.ticktext
    assert "pipelined (fp16)" in views.ladder("matmul", recording="Fake").layout.yaxis.ticktext
    figure = views.roofline([PADDED, gpt2lab.variant("matmul", "pipelined")])
    assert "left out: pipelined" in figure.layout.title.subtitle.text


def test_the_roofline_places_a_kernel_by_its_flops_and_bytes(recorded):
    point = views.roofline([PADDED], precision="float32").data[-1]
    timed = load_recording().benchmark(PADDED, precision="float32")
    assert point.y[0] == timed.teraflops
    assert point.x[0] == pytest.approx(2 * 4096 * 3072 * 768 / (4 * (4096 * 3072 + 7168 * 768)), rel=1e-3)
    assert views.roofline([timed]).data[-1].y == point.y


def test_a_timeline_has_every_launch(recorded):
    figure = views.timeline("baseline")
    assert len(figure.data[0].x) == len(load_recording().timelines["baseline prefill 1x256"].spans)
    assert figure.layout.title.text.startswith("layernorm/naive takes 100%")


@pytest.mark.parametrize(("recording", "origin"), [(None, "live"), ("Fake", "recorded")])
def test_the_waterfall_leads_from_baseline_to_fastest(live, recording, origin):
    figure = views.waterfall(recording=recording)
    assert figure.layout.title.subtitle.text.startswith(origin)
    prefill = figure.data[0]
    reached = [10 ** (base + x) for base, x in zip(prefill.base, prefill.x, strict=True)]
    assert reached == pytest.approx([990, *[95] * 4, *[10] * 7], rel=1e-3)


def test_the_ablation_plots_show_its_ratios(recorded):
    result = load_recording().ablation
    assert "Prefill suffers most from matmul=naive" in views.plot_ablation(result).layout.title.text
    assert 10 ** views.plot_interactions(result).data[0].x[0] == pytest.approx(result.pairs[0].prefill_synergy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: views.source(gpt2lab.variant("matmul", "cublas")), "no source"),
        (lambda: views.source("padded"), "Pass a variant"),
        (lambda: views.source(3), "Expected a Variant"),
        (lambda: views.diff(gpt2lab.variant("matmul", "naive")), "no shipped parent"),
        (lambda: views.ladder("matmull"), "no op named"),
        (lambda: views.roofline(PADDED), "list of variants"),
        (lambda: views.timeline("baseline", tokens=7), "The recording has: baseline prefill"),
        (lambda: views.waterfall("gpt2"), "takes a model"),
        (lambda: views.plot_ablation(None), "measure.ablation"),
    ],
)
def test_bad_arguments_are_named(recorded, call, message):
    with pytest.raises(LabError, match=message):
        call()
