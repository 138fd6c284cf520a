from types import SimpleNamespace

import pytest

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.views.style import colour
from gpt2lab.views.widgets.controls import agreement, transcript
from gpt2lab.views.widgets.playground import Throttle

PROMPT = "One two three"
MARKUP = r"<img src=x> <b>bold</b> &amp; $x^2$ \(y\)"


def made_up(decoder, milliseconds, *, prompt_tokens=10, machine="Card", text="", tokens=()):
    """A run with known times. Its first token takes a whole second."""
    result = SimpleNamespace(
        token_seconds=[1.0, *(time / 1e3 for time in milliseconds)],
        text=text,
        tokens=list(tokens),
        seconds_to_first_token=1.0,
        tokens_per_second=5.0,
        finish_reason="length",
    )
    return views.DecoderRun(decoder, machine, "float16", prompt_tokens, result)


def test_every_decoder_is_timed_on_the_same_text_even_without_a_seed(tiny):
    runs = views.time_decoders(tiny, PROMPT, decoders=["graph", "cached", "recompute"], max_new_tokens=5)
    assert [run.decoder for run in runs] == ["graph", "cached", "recompute"]
    for run in runs:
        assert run.result.tokens == runs[0].result.tokens
        assert run.result.finish_reason == "length"
        assert list(run.step_seconds) == [4, 5, 6, 7]
        assert all(seconds > 0 for seconds in run.step_seconds.values())
        assert (run.machine, run.precision) == ("the CPU", "float32")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": "gpt2"}, "gpt2lab.load"),
        ({"prompt": ["a", "b"]}, "one str"),
        ({"decoders": "cached"}, "list of names"),
        ({"decoders": []}, "list of names"),
        ({"decoders": ["cached", "quick"]}, "quick"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_arguments_are_named(tiny, arguments, words):
    with pytest.raises(LabError, match=words):
        views.time_decoders(**{"model": tiny, "prompt": PROMPT, **arguments})


@pytest.mark.parametrize(("device", "words"), [("emulator", "cannot time"), ("cpu", "no tokenizer")])
def test_a_model_that_cannot_be_timed_on_text_is_refused(tiny, device, words):
    with pytest.raises(LabError, match=words):
        views.time_decoders(gpt2lab.random_model(tiny.config, device=device), PROMPT)


def test_the_plot_has_the_steps_in_milliseconds_and_names_its_origin():
    figure = views.plot_decoders([made_up("cached", [2, 2, 2]), made_up("recompute", [4, 6, 8])])
    assert [trace.x for trace in figure.data] == [(11, 12, 13)] * 2
    assert figure.data[1].y == pytest.approx((4, 6, 8))
    assert [trace.line.color for trace in figure.data] == [colour("cached"), colour("recompute")]
    assert "(ms)" in figure.layout.yaxis.title.text
    assert "(tokens)" in figure.layout.xaxis.title.text
    assert figure.layout.title.subtitle.text.startswith("Live, on Card in float16.")


@pytest.mark.parametrize(
    ("runs", "finding"),
    [
        ([], "No decode step"),
        ([made_up("cached", [])], "No decode step"),
        ([made_up("graph", [0.25, 90, 0.25])], "Near 13 tokens, graph takes 0.250 ms a token"),
        ([made_up("cached", [2, 2, 2]), made_up("recompute", [7])], "Near 11 tokens, recompute takes 3.5 times"),
        ([made_up("cached", [4]), made_up("recompute", [2])], "cached takes 2.0 times as long as recompute"),
        ([made_up("cached", [2]), made_up("recompute", [2.1])], "about as long as cached"),
        ([made_up("cached", [2]), made_up("recompute", [2], prompt_tokens=50)], "no length in common"),
    ],
)
def test_the_title_follows_the_data(runs, finding):
    assert finding in views.plot_decoders(runs).layout.title.text


def test_runs_of_one_decoder_join_unless_their_machines_differ():
    short, long = made_up("recompute", [1, 2]), made_up("recompute", [9], prompt_tokens=50)
    figure = views.plot_decoders([long, short])
    assert [trace.x for trace in figure.data] == [(11, 12, 51)]
    assert "Near 51 tokens, recompute takes 9.00 ms" in figure.layout.title.text
    assert len(views.plot_decoders([short, made_up("recompute", [3], machine="Other")]).data) == 2


def test_a_prompt_may_be_token_ids(tiny):
    (run,) = views.time_decoders(tiny, [5] * 20, decoders=["cached"], max_new_tokens=3, temperature=0)
    assert list(run.step_seconds) == [21, 22]


def test_the_plot_refuses_what_is_not_a_list_of_runs():
    with pytest.raises(LabError, match="time_decoders"):
        views.plot_decoders(made_up("cached", [1]))


def test_names_are_not_markup_in_a_plot():
    figure = views.plot_decoders([made_up(MARKUP, [1], machine=MARKUP)])
    for text in (figure.layout.title.text, figure.layout.title.subtitle.text, figure.data[0].name):
        assert "&lt;b&gt;bold" in text
        assert not set("<$") & set(text)


def test_prompts_and_generated_text_are_not_markup():
    page = transcript(MARKUP, ["cached"], [made_up("cached", [1], text=MARKUP)])
    assert page.count("&lt;img src=x&gt; &lt;b&gt;bold&lt;/b&gt; &amp;amp;") == 2
    assert "<img" not in page
    assert "tex2jax_ignore" in page


@pytest.mark.parametrize(("tokens", "words"), [([1, 2, 3], "same"), ([1, 9, 3], "token 2"), ([1, 2], "token 3")])
def test_a_fork_is_reported_where_it_happens(tokens, words):
    assert words in agreement(made_up("cached", [], tokens=[1, 2, 3]), made_up("recompute", [], tokens=tokens))


@pytest.mark.parametrize(("cost", "most"), [(0.0, 100), (0.05, 10)])
def test_redraws_are_rare_and_rarer_when_they_are_slow(cost, most):
    now, draws = [0.0], []

    def draw():
        draws.append(now[0])
        now[0] += cost

    throttle = Throttle(0.1, clock=lambda: now[0])
    while now[0] < 10:
        now[0] += 0.001
        throttle(draw)
    assert 0.9 * most <= len(draws) <= most
