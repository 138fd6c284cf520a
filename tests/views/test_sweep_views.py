import dataclasses

import ipywidgets as widgets
import pytest

from gpt2lab import LabError, views
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.measure.results import Sweep, SweepRow
from gpt2lab.ops.catalogue import OPS
from gpt2lab.views.still import Canvas, _leaves
from tests.measure.fake_gpu import fake_gpu, folders, recorder

__all__ = ["fake_gpu", "folders", "recorder"]


def row(tile, unroll, time, modelled, **more):
    settings = {"TILE": tile, "UNROLL": unroll, "PAD": 1}
    return SweepRow(settings=settings, microseconds=time, predicted_microseconds=modelled, registers=tile, **more)


SWEEP = Sweep(
    op="matmul",
    variant="padded",
    shape=OPS["matmul"].shape((64, 64, 64)),
    precision="float32",
    rows=(
        *(row(16, 1, 40.0, 9.0), row(16, 2, 30.0, 9.0), row(16, 4, 10.0, 9.0)),
        *(row(32, 1, 15.0, 5.0), row(32, 2, 12.0, 5.0), row(32, 4, None, 5.0, failure="<b>too large</b>")),
    ),
    gpu="<i>Card</i>",
)


def test_the_map_has_a_cell_for_each_configuration_and_frames_the_winner():
    figure = views.sweep_map(SWEEP)
    assert [list(line) for line in figure.data[0].z] == [[40, 30, 10], [15, 12, None]]
    assert figure.layout.title.text == "TILE=16 UNROLL=4 wins; the slowest takes 4.00 times as long"
    (frame,) = figure.layout.shapes
    assert frame.x0 < 2 < frame.x1 and frame.y0 < 0 < frame.y1
    assert figure.layout.annotations[-1].text == "failed"


def test_names_and_failures_stay_text_and_the_origin_is_shown():
    sweep = dataclasses.replace(SWEEP, origin="recorded", stale=True)
    assert "&lt;b&gt;too large" in views.sweep_map(sweep).layout.annotations[-1].hovertext
    for figure in views.sweep_map(sweep), views.sweep_prediction(sweep):
        assert figure.layout.title.subtitle.text.endswith("recorded, stale, &lt;i&gt;Card&lt;/i&gt;")


def test_the_predicted_winner_is_held_against_the_fastest():
    figure = views.sweep_prediction(SWEEP)
    assert figure.layout.title.text.startswith("The predicted winner is 50% slower than the fastest")
    assert [list(trace.y) for trace in figure.data[2:]] == [[10], [15]]
    along = views.sweep_prediction(dataclasses.replace(SWEEP, rows=SWEEP.rows[:3]))
    assert [list(trace.y) for trace in along.data] == [[40, 30, 10], [9, 9, 9]]


def test_an_estimated_sweep_is_drawn_by_its_estimates():
    rows = row(16, 1, None, 9.0), row(32, 1, None, 3.0)
    sweep = dataclasses.replace(SWEEP, rows=rows, origin="estimated")
    figure = views.sweep_map(sweep)
    assert figure.layout.title.text == "TILE=32 should win; the slowest would take 3.00 times as long"
    assert "estimated" in figure.layout.title.subtitle.text
    assert "Nothing was timed" in views.sweep_prediction(sweep).layout.title.text


def test_one_hopeless_time_does_not_flatten_the_others():
    sweep = dataclasses.replace(SWEEP, rows=(row(16, 1, 4000.0, 9.0), *SWEEP.rows[1:]))
    assert views.sweep_map(sweep).data[0].zmax == 30
    assert views.sweep_prediction(sweep).layout.yaxis.type == "log"


def test_a_sweep_in_which_everything_failed_is_still_drawn():
    sweep = dataclasses.replace(SWEEP, rows=SWEEP.rows[-1:])
    assert views.sweep_map(sweep).layout.title.text == "Every configuration failed"
    assert "Too few" in views.sweep_prediction(sweep).layout.title.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: views.sweep_map("padded"), "measure.sweep returns"),
        (lambda: views.sweep_map(SWEEP, show="speed"), "Choose from: microseconds"),
        (lambda: views.sweep_map(SWEEP, across="PAD"), "Choose from: TILE, UNROLL"),
        (lambda: views.sweeps([SWEEP]), "measure.sweep returns"),
        (views.sweeps, "No recording holds a sweep"),
    ],
)
def test_a_mistake_names_its_fix(call, words):
    with pytest.raises(LabError, match=words):
        call()


def test_every_control_redraws(recorder):
    record(parts=["sweeps"], op="matmul", progress=False)
    shown = list(_leaves(views.sweeps(SWEEP)))
    controls = {each.description: each for each in shown if isinstance(each, widgets.Dropdown)}
    heat, prediction = (each for each in shown if isinstance(each, Canvas))
    assert list(controls) == ["From", "Sweep", "Show", "Columns"]

    controls["Show"].value = "registers"
    assert [list(line) for line in heat.figure.data[0].z] == [[16] * 3, [32] * 3]
    assert heat.figure.layout.title.text.startswith("Registers a thread: from 16 to 32, and 16 for the fastest")
    controls["Columns"].value = "TILE"
    assert [list(line) for line in heat.figure.data[0].z] == [[16, 32]] * 3
    controls["From"].index = 1
    assert "recorded, Fake H100" in heat.figure.layout.title.subtitle.text
    for index, (label, _) in enumerate(controls["Sweep"].options):
        controls["Sweep"].index = index
        assert all(label.split()[0] in each.figure.layout.title.subtitle.text for each in (heat, prediction))
        assert heat.figure.layout.xaxis.title.text == controls["Columns"].value
    controls["From"].index = 0
    assert prediction.figure.layout.title.text.startswith("The predicted winner is 50% slower")
