from dataclasses import replace

import pytest

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.measure.results import LineShare


@pytest.fixture(scope="module")
def estimate():
    return gpt2lab.estimate(gpt2lab.variant("matmul", "tiled"), (256, 256, 256), "float32", "T4")


def test_the_picture_has_the_limits_the_sentence_the_lines_and_the_error(estimate):
    figure = views.plot_estimate(estimate)
    (bars,) = figure.data
    assert bars.y[0] == estimate.bottleneck and list(bars.x) == [estimate.limits[name] for name in bars.y]
    assert figure.layout.title.subtitle.text.startswith("Estimated, T4")
    words = figure.layout.annotations[-1].text.replace("<br>", " ").replace("\N{NO-BREAK SPACE}", " ")
    assert estimate.explanation in words and estimate.lines[0].text in words and "unchecked" in words


def test_a_source_line_stays_text(estimate):
    odd = replace(estimate, lines=(LineShare(file="<i>.cu", line=1, text="<b>$x$</b>", share=1),))
    assert "&lt;b&gt;&#36;x" in views.plot_estimate(odd).layout.annotations[-1].text


def test_only_an_estimate_is_drawn():
    with pytest.raises(LabError, match=r"gpt2lab\.estimate"):
        views.plot_estimate(gpt2lab.variant("gelu", "naive"))


def test_a_ladder_on_another_card_is_estimated():
    figure = views.ladder("gelu", gpu="A40")
    naive, vector = (gpt2lab.estimate(gpt2lab.variant("gelu", name), gpu="A40") for name in ("naive", "vector"))
    assert figure.data[0].x == (1, naive.microseconds / vector.microseconds)
    assert "estimated, A40" in figure.layout.title.subtitle.text
    with pytest.raises(LabError, match="one of them"):
        views.ladder("gelu", gpu="A40", recording="H100")
