import pytest

from gpt2lab import LabError, views
from gpt2lab.measure import load_recording, sources
from gpt2lab.views.widgets import playground
from tests.measure.fake_gpu import folders
from tests.views.recorded import live, quick_models, recorded, recording_file

__all__ = ["folders", "live", "quick_models", "recorded", "recording_file"]


@pytest.fixture
def study(recorded):
    return load_recording().decode_study


@pytest.mark.parametrize(
    ("part", "times", "finding"),
    [
        ("decoders", (800, 400, 300, 200), "megakernel takes 200 µs a token, 2.00"),
        ("handoffs", (2, 1), "1.00 µs by mail"),
        ("forms", (200, 300), "1 could not be timed"),
        ("sampling", (200, 220), "adds up to 20.0 µs"),
    ],
)
def test_each_part_of_a_study_is_drawn(study, part, times, finding):
    figure = views.plot_decode_study(study, part)
    assert figure.data[0].x == times and finding in figure.layout.title.text
    assert "recorded, Fake H100" in figure.layout.title.subtitle.text


def test_the_timeline_by_sm_follows_its_menu(study):
    widget = views.sm_timeline(study, layer=3)
    assert "5.00 µs of layer 3" in widget.figure.layout.title.text
    assert [note.text for note in widget.figure.layout.annotations] == ["qkv", "attention", "proj", "up", "down"]
    working = widget.figure.data[2]
    assert [working.y.count(block) for block in range(4)] == [5, 5, 4, 4]  # two blocks have no keys
    widget.children[0].value = "the whole token"
    assert widget.figure.layout.xaxis.range == pytest.approx((0, 62.23))


def test_bad_arguments_are_named(study):
    for call, words in [
        (lambda: views.plot_decode_study(study, "floor"), "Choose from: decoders"),
        (lambda: views.plot_decode_study(None), "measure.decode_study"),
        (lambda: views.sm_timeline(study, layer=12), "from 0 to 11"),
        (lambda: views.source("mailbox.cuh"), "such as 'megakernel/mailbox.cuh'"),
        (lambda: views.source("../pyproject.toml"), "no kernel file"),
    ]:
        with pytest.raises(LabError, match=words):
            call()


def test_a_kernel_file_is_shown_whole_or_in_part():
    assert "#pragma once" in views.source("megakernel/ring.cuh").text
    assert "__launch_bounds__" in views.source("megakernel/decode.cu", only="decode").text.splitlines()[1]
    part = views.source("megakernel/decode.cu", only="SpinLimit").text
    assert "SpinLimit, from megakernel/spin.cuh" in part and "#pragma once" not in part


def test_the_graph_has_launches_and_the_megakernel_stages(recorded):
    assert "88 launches" in views.timeline("graph", "decode").layout.title.subtitle.text
    title = views.timeline("fastest", "decode").layout.title
    assert "63 stages" in title.subtitle.text and title.text.startswith("qkv takes 19%")
    assert views.waterfall().layout.yaxis.ticktext[-2:] == ("+ megakernel", "fastest")


def test_the_playground_offers_it_only_where_it_can_run(recorded, tiny):
    on_gpu = sources.source_for("Fake").model()
    assert "megakernel" in playground._decoders_on_offer(on_gpu)
    assert "megakernel" not in playground._decoders_on_offer(tiny)
    models = on_gpu, on_gpu.using(decoder="graph"), on_gpu.using(matvec="warp")
    assert [playground._models_on_offer(each)[1] for each in models] == ["fastest", "fastest", "yours"]


def test_the_switchboard_says_that_numpy_has_none(recorded, quick_models, tiny):
    board = views.switchboard(tiny, decoder="megakernel")
    board._generate.click()
    assert "cached in place of the megakernel" in board._text.value
