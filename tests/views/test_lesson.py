import json

import pytest

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.measure import sources
from gpt2lab.measure.kernel.nsight import NoCountersError
from gpt2lab.views import still
from gpt2lab.views.widgets.lesson import METRICS
from tests.measure.fake_gpu import folders
from tests.views.recorded import live, quick_models, recorded, recording_file

__all__ = ["folders", "live", "quick_models", "recorded", "recording_file"]

TIME, TRAFFIC, PREFILL, DECODE = range(4)


def bars(widget, panel):
    return [trace.x for trace in widget.figure.data if trace.type == "bar"][panel]


def words(widget):
    return widget.figure.to_json() + widget._notes.value


def test_each_toggle_adds_or_removes_its_bars(recorded):
    names = ["tiled", "padded", "swizzled"]
    widget = views.compare("matmul", names)
    assert widget.figure.layout.title.text.startswith("swizzled is ")
    assert "recorded, Fake H100" in words(widget)
    assert len(set(bars(widget, DECODE))) == 1  # which uses matvec
    colours = dict(zip(names, widget.figure.data[0].marker.color, strict=True))
    for name in names:
        widget._toggles[name].value = False
        others = [each for each in names if each != name]
        assert [row.label for row in widget.rows] == others
        assert list(widget.figure.data[0].marker.color) == [colours[each] for each in others]
        widget._toggles[name].value = True
    for toggle in widget._toggles.values():
        toggle.value = False
    assert widget.figure is None and "at least one" in widget._status.value


def test_each_shape_has_its_own_traffic_and_what_is_not_recorded_is_estimated(recorded):
    widget = views.compare("matmul", ["tiled", "padded"], ["up", (64, 64, 64), (64, 64, 128)], precision="float32")
    origins = []
    for label in widget._shape.options:
        widget._shape.value = label
        for row in widget.rows:
            assert row.time.shape == row.traffic.shape and f"K={row.time.shape['K']}, {row.traffic.precision}" in label
            assert row.traffic.dram_read_bytes is not None
        origins.append({row.time.origin for row in widget.rows})
    assert origins == [{"recorded"}, {"estimated"}, {"estimated"}]
    assert widget.figure.layout.title.text.startswith("Estimated: ") and "within" in widget._notes.value


def test_another_card_is_estimated_once_and_the_whole_model_on_request(recorded, quick_models, monkeypatch):
    widget = views.compare("gelu", ["naive", "vector"], [(1 << 20,)], estimate_model=False)
    times = {}
    for card in "T4", "A40":
        widget._source.value = card
        assert {(row.estimate.gpu, row.traffic.gpu, row.benchmark) for row in widget.rows} == {(card, card, None)}
        times[card] = widget.rows[1].estimate.microseconds
    assert times["T4"] > times["A40"] and "unchecked" in widget._notes.value
    assert not quick_models and "Tick" in widget._notes.value
    widget._estimate_model.value = True
    assert {row.model.prefill.gpu for row in widget.rows} == {"A40"} and all(bars(widget, DECODE))
    assert len(quick_models) == 4
    monkeypatch.setattr(sources, "checked_estimate", None)
    widget._toggles["naive"].value = False
    assert len(quick_models) == 4 and widget.rows[0].estimate.microseconds == times["A40"]


def test_each_count_can_be_shown(recorded):
    widget = views.compare("layernorm", ["naive", "warp"], traffic="DRAM bytes")
    assert widget._metric.value == "DRAM bytes"
    for name, metric in METRICS.items():
        widget._metric.value = name
        assert bars(widget, TRAFFIC) == tuple(metric.of(row.traffic) for row in widget.rows)
        assert widget.figure.layout.xaxis2.title.text == metric.axis


def test_the_reader_picks_among_recordings_and_sees_what_is_stale(recorded):
    other = json.loads(recorded.read_text().replace("Fake H100", "Other"))
    for entry in other["entries"]:
        if entry["key"].startswith("gelu/vector"):
            entry["fingerprint"] = {"architecture": "sm_90a", "source": "earlier"}
    recorded.with_name("other.json").write_text(json.dumps(other))
    widget = views.compare("gelu", ["naive", "vector"])
    assert "stale" not in words(widget)
    widget._source.index = 1
    assert {row.benchmark.gpu for row in widget.rows} == {"Other"}
    assert "stale: vector" in words(widget)


def test_an_own_variant_is_estimated_beside_its_parent_and_its_name_stays_text(recorded):
    mine = gpt2lab.variant("gelu", "naive").replace(name="<b>mine</b>")
    widget = views.compare("gelu", ["naive", mine])
    assert [row.time.origin for row in widget.rows] == ["estimated"] * 2
    assert bars(widget, TIME)[0] == bars(widget, TIME)[1]
    assert "<b>mine" not in widget._notes.value + str(widget.figure.layout.yaxis.ticktext)


@pytest.mark.parametrize("names", [["naive", "flash_simt", "flash"], ["flash_simt", "flash"]])
def test_bars_in_different_precisions_say_so_in_every_panel(recorded, quick_models, names):
    widget = views.compare("attention", names, ["prefill"])
    axes = [list(widget.figure.layout[f"yaxis{number}"].ticktext) for number in range(1, 5)]
    assert axes == [names] * 4
    widget._shape.value = next(label for label in widget._shape.options if "float32" in label)
    axes = [list(widget.figure.layout[f"yaxis{number}"].ticktext)[-2:] for number in range(1, 5)]
    assert axes == [["flash_simt (fp32)", "flash (fp16)"]] * 4
    assert "(fp" in widget.figure.layout.title.text


def test_a_live_result_is_measured_once_and_the_profiler_shows_progress(live):
    widget = views.compare("gelu", ["naive", "vector"])
    shown = []
    widget._status.observe(lambda change: shown.append((change.new, len(live.profiled), widget.figure)), "value")
    widget._shape.index = 1
    _, runs, figure = next(each for each in shown if "Counting" in each[0])
    assert runs == 1 and "beyond L2" in figure.layout.title.subtitle.text  # the times came first
    widget._shape.index = 0
    widget._toggles["naive"].value = False
    assert (len(live.timed), len(live.profiled)) == (4, 2)
    assert widget.rows[0].model.origin == widget.rows[0].benchmark.origin == "live"


def test_a_variant_that_the_card_cannot_run_stands_apart(live):
    widget = views.compare("matmul", ["mma", "pipelined"])
    assert bars(widget, TIME)[1] is None and widget.figure.layout.title.text.startswith("mma takes")
    assert "sm_80" in widget._notes.value and "recorded, Fake H100" in widget._notes.value


def test_a_widget_starts_on_the_recording_if_the_card_runs_none_of_its_variants(live):
    (row,) = views.compare("attention", ["flash_hopper"]).rows
    assert (row.benchmark.origin, row.benchmark.gpu, row.notes) == ("recorded", "Fake H100", [])
    assert not live.timed


def test_a_hopper_kernel_stands_apart_from_a_live_time(live):
    flash, hopper = views.compare("attention", ["flash", "flash_hopper"]).rows
    assert flash.benchmark.origin == "live"
    assert hopper.benchmark is None
    assert "sm_90" in hopper.notes[0] and "recorded, Fake H100" in hopper.notes[0]


def test_without_counters_the_traffic_is_estimated_and_says_so(live, monkeypatch):
    def refuse(cases):
        raise NoCountersError("The driver keeps its counters.")

    monkeypatch.setattr(sources, "traffic_many", refuse)
    widget = views.compare("gelu", ["naive"])
    assert widget.rows[0].traffic.origin == "estimated" and "keeps its counters" in widget._notes.value


def test_a_still_has_the_settings_and_the_figure_on_show(recorded):
    widget = views.compare("gelu", ["naive", "vector"])
    widget._toggles["naive"].value = False
    caption, figure = json.loads(still.parts(widget.model_id))
    assert "☐ naive · ☑ vector" in caption["text/plain"]
    assert figure[still.PLOTLY_MIME]["layout"]["title"]["text"].startswith("vector takes")


def test_a_still_finds_the_playgrounds_figure_too(tiny):
    assert still.PLOTLY_MIME in json.loads(still.parts(views.Playground(tiny).model_id))[-1]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("naive", {}, "must be a list"),
        (["nave"], {}, "no variant named"),
        ([gpt2lab.variant("matmul", "naive")], {}, "one op at a time"),
        (["naive"], {"shapes": "prefill"}, "list of shapes"),
        (["naive"], {"precision": "bfloat16"}, "no precision"),
        (["naive"], {"traffic": "cars"}, "must be one of"),
    ],
)
def test_bad_arguments_are_named(recorded, names, options, message):
    with pytest.raises(LabError, match=message):
        views.compare("gelu", names, **options)


@pytest.mark.gpu
def test_on_a_gpu_every_panel_is_live():
    widget = views.compare("layernorm", ["block", "warp"], ["prefill"])
    assert [(row.benchmark.origin, row.model.origin) for row in widget.rows] == [("live", "live")] * 2
    assert all(row.traffic.global_load_sectors > 0 for row in widget.rows)


def test_a_lesson_sets_its_variants_side_by_side_in_the_graph(live, monkeypatch):
    decoders = set()
    monkeypatch.setattr(sources, "time_decode", lambda model, *_: decoders.add(model.plan.decoder) or 1)
    views.compare("matmul", ["register", "mma"], ["up"], precision="float16")
    assert decoders == {"graph"}
