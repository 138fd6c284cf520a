"""The widgets on the shipped recording."""

from gpt2lab import views
from gpt2lab.measure.sources import source_for
from gpt2lab.views import alike
from tests.views.test_lesson import PREFILL, TRAFFIC, bars


def test_a_variant_with_no_counts_takes_none_from_the_others():
    widget = views.compare("attention", ["naive", "flash_simt", "flash"], ["windowed"], traffic="DRAM bytes")
    assert [row.traffic.origin for row in widget.rows] == ["estimated", "recorded", "recorded"]
    assert all(row.traffic.shape["window"] == 128 for row in widget.rows)
    assert ["≈" in text for text in widget.figure.data[5].text] == [True, False, False]


def test_a_library_on_the_switchboard_is_set_against_its_preset_with_no_estimate(monkeypatch):
    monkeypatch.setattr(alike, "estimated_phase", None)
    title = views.switchboard(source_for(None).model(), "fastest", matmul="cublas").figure.layout.title.text
    assert "over fastest" in title and "in prefill" in title


def test_no_bar_of_dram_falls_short_of_its_floor():
    widget = views.compare("matmul", ["pipelined", "wgmma", "cublas"], traffic="DRAM bytes")
    floors = widget.figure.data[4].x
    assert all(floor <= bar < 1.1 * floor for bar, floor in zip(bars(widget, TRAFFIC), floors, strict=True))


def test_a_softmax_changes_the_whole_model_and_adamw_is_no_part_of_it():
    naive, online = bars(views.compare("softmax", ["naive", "online"]), PREFILL)
    assert naive > online
    assert sum(trace.type == "bar" for trace in views.compare("adamw", ["naive"]).figure.data) == 2
