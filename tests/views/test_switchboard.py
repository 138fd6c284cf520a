import math

import pytest

from gpt2lab import LabError, random_model, views
from gpt2lab.checkpoints.config import Config
from gpt2lab.measure.sources import source_for
from tests.measure.fake_gpu import folders
from tests.views.recorded import live, quick_models, recorded, recording_file

__all__ = ["folders", "live", "quick_models", "recorded", "recording_file"]

pytestmark = pytest.mark.usefixtures("quick_models")


@pytest.fixture
def gpt2(recorded):
    """Only its shapes, which is all that a modelled time needs."""
    return source_for("Fake").model()


def origins(board):
    return [{getattr(time, phase).origin for time in board.times.values()} for phase in ("prefill", "decode")]


def test_every_switch_reaches_the_plan_and_has_times_of_one_kind(gpt2):
    board = views.switchboard(gpt2)
    assert board.times["yours"] == board.times["baseline"]
    for name, switch in board._switches.items():
        switch.value = {"decoder": "graph", "decode_attention": "split"}.get(name, switch.options[-1][1])
        assert f"{name}={switch.value!r}".replace("'", "&#x27;") in board._plan.value
        assert all(time.prefill_microseconds and time.decode_microseconds for time in board.times.values())
        assert all(each == {"estimated"} or "estimated" not in each for each in origins(board))
        assert len({(time.batch, time.tokens) for time in board.times.values()}) == 1
        switch.value = "-"
    board._preset.value = "fastest"
    assert board.times["yours"] == board.times["fastest"] != board.times["baseline"]


def test_an_alignment_is_estimated_with_the_graph_for_the_megakernel_and_sinks_alone_are_recorded(gpt2, quick_models):
    board = views.switchboard(gpt2, "fastest", sinks=4)
    assert board.times["yours"] == board.times["fastest"] and not quick_models
    board._switches["alignment"].value = 16
    assert origins(board) == [{"estimated"}] * 2 and "about" in board.figure.layout.title.text
    assert [model.plan.decoder for model in quick_models[3:]] == ["recompute", "graph", "graph"]
    assert [model.planner.alignment for model in quick_models[:3]] == [None, 16, None]


def test_another_card_plans_for_itself(gpt2):
    board = views.switchboard(gpt2, "fastest")
    board._source.value = "T4"
    assert "matmul/mma" in board._plan.value and {time.prefill.gpu for time in board.times.values()} == {"T4"}


def test_bars_in_different_precisions_say_so(gpt2):
    figure = views.switchboard(gpt2, matmul="mma").figure
    assert figure.layout.yaxis.ticktext == ("baseline (fp32)", "yours (fp16)", "fastest (fp16)")
    assert "in float16" in figure.layout.title.text


def test_a_conflict_is_shown_in_words_until_it_is_undone(gpt2):
    board = views.switchboard(gpt2, "fastest", gelu="vector")
    board._switches["fuse"].value = True
    assert board.figure is None and "conflicts with fuse=True" in board._status.value
    board._switches["gelu"].value = "-"
    assert board.figure is not None and board._status.value == ""
    assert board._switches["gelu"].label == "-"


def test_live_and_recorded_times_are_never_shown_together(live, gpt2):
    board = views.switchboard(gpt2, matmul="mma")
    assert [time.prefill_microseconds for time in board.times.values()] == [990, 95, 10]
    board._source.index = 1
    assert origins(board) == [{"recorded"}] * 2


def test_generate_writes_with_the_switches(recorded, tiny):
    board = views.switchboard(tiny, window=32)
    board._generate.click()
    assert "one day become" in board._text.value and "NumPy" in board._text.value


def test_generate_leaves_a_conflict_on_show_and_writes_nothing(recorded, tiny):
    board = views.switchboard(tiny, "fastest", gelu="vector", fuse=True)
    board._generate.click()
    assert board._generate.disabled and "conflicts" in board._status.value and not board._text.value
    board._switches["fuse"].value = "-"
    assert not board._generate.disabled


def test_rounded_weights_show_their_kernel_and_what_they_cost(recorded, tiny):
    board = views.switchboard(tiny, "fastest", weights="int4", decoder="graph")
    assert "quantized_matvec/" in board._plan.value and "With int4 weights the mean KL" in board._notes.value
    board._switches["weights"].value = "-"
    assert "KL" not in board._notes.value


def test_a_fast_bar_is_no_sliver(gpt2):
    figure = views.switchboard(gpt2).figure
    low, high = figure.layout.xaxis.range
    assert figure.layout.xaxis.type == "log" and "log scale" in figure.layout.xaxis.title.text
    assert (math.log10(min(figure.data[0].x)) - low) / (high - low) > 0.04


@pytest.mark.parametrize(("settings", "message"), [({"speed": 11}, "no switch"), ({"window": 7}, "no position")])
def test_bad_settings_are_named(gpt2, settings, message):
    with pytest.raises(LabError, match=message):
        views.switchboard(gpt2, **settings)


@pytest.mark.gpu
def test_on_a_gpu_the_times_are_live():
    board = views.switchboard(random_model(Config(layers=1, heads=2, width=128, context=128, vocabulary=512)))
    assert [time.origin for time in board.times.values()] == ["live"] * 3
