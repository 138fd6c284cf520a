import dataclasses

import pytest

import gpt2lab
from gpt2lab.model.continuation import Generation
from gpt2lab.views.widgets.rounding import head_rounding
from gpt2lab.views.widgets.speculation import drafted_text, plot_draft_gain, speculation

CONFIG = gpt2lab.Config(layers=1, heads=2, width=64, context=64, vocabulary=256)


class Bytes:
    end_of_text = 0

    def __len__(self):
        return 256

    def encode_array(self, text):
        return gpt2lab.model.inputs.token_array(list(text.encode()), 256)

    def decode(self, ids):
        return self.bytes_of(ids).decode(errors="replace")

    def bytes_of(self, ids):
        return b"<b>$\xe2" if ids == [1] else bytes(ids)


@pytest.fixture
def model():
    model = gpt2lab.random_model(CONFIG, device="cpu")
    model.weights.checkpoint = dataclasses.replace(model.checkpoint, tokenizer=Bytes())
    return model.using()


def test_the_head_widget_finds_the_column_with_a_large_input():
    model = gpt2lab.random_model(CONFIG, device="cpu")
    model.checkpoint.tensors["final_norm.gain"][17] = 30
    widget = head_rounding(model)
    plain = widget.rounding
    assert plain.logit_errors.argmax() == 17 and widget.figure.data[1].text[0] == "17"
    widget._scaled.value = True
    assert widget.rounding.logit_errors[17] < plain.logit_errors[17] / 2
    widget._bits.value = 4
    assert widget.rounding.mean_kl > plain.mean_kl and "Scaled int4" in widget.figure.layout.title.text


def test_a_drafted_text_shows_what_was_rejected_and_stays_text(model):
    times = {"seconds_to_first_token": 0, "token_seconds": [], "tokens_per_second": 0}
    result = Generation(text="", tokens=[65, 66, 67], proposals=[None, 66, 1], finish_reason="length", **times)
    shown = drafted_text(model, result)
    assert shown.text.startswith("AB[<b>$\\xe2]C\n1 of 2 proposals accepted")
    assert "&lt;b&gt;$\\xe2</s>" in shown.markup and "<b>" not in shown.markup
    with pytest.raises(gpt2lab.LabError, match="with a draft"):
        drafted_text(model, model.generate("x", 2))


def test_the_predicted_gain():
    figure = plot_draft_gain(0.5, 0.1, measured={2: 1.3})
    assert figure.data[0].y[1] == pytest.approx(1.75 / 1.2) and figure.data[1].y == (1.3,)
    assert "1.30" in figure.layout.title.text
    assert "should pay" in plot_draft_gain(0.5, 0.1).layout.title.text
    assert "should lose" in plot_draft_gain(0.5, 0.9).layout.title.text
    with pytest.raises(gpt2lab.LabError, match="acceptance from 0 to 1"):
        plot_draft_gain(64, 0.1)


def test_the_speculation_widget_generates_again_only_for_another_text(model):
    widget = speculation(model, gpt2lab.random_model(dataclasses.replace(CONFIG, width=16), device="cpu"), "Hi")
    first = widget.result
    assert first.tokens == model.generate("Hi", 32, seed=0, ignore_eos=True).tokens
    widget._lap_cost.value = 3
    assert widget.result is first and "should lose" in widget.figure.layout.title.text
    widget._seed.value = 1
    assert widget.result.tokens != first.tokens
    widget._prompt.value = "x" * 100
    assert "context holds 64" in widget._status.value and widget.figure is None
