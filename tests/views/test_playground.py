"""Every control is moved as a reader would move it, found by its label."""

import html
import threading
import time
import types

import ipywidgets as widgets
import pytest
from IPython.core.events import EventManager, available_events

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.views.widgets import background, playground

PROMPT = "One two three"
COMPARE = "Run both with and without the KV cache"
DEFAULTS = {"max_new_tokens": 6, "temperature": 0.8, "top_k": 40, "top_p": 1.0, "seed": 0}


class Reader:
    def __init__(self, model):
        self.playground = views.Playground(model, prompt=PROMPT, max_new_tokens=6)
        parts = list(leaves(self.playground))
        self.controls = {part.description: part for part in parts if getattr(part, "description", "")}
        self.status, self.text = (part for part in parts if isinstance(part, widgets.HTML))

    @property
    def figure(self):
        return self.playground.figure

    def generate(self, settings=None):
        for label, value in (settings or {}).items():
            self.controls[label].value = value
        self.controls["Generate"].click()
        return self.wait()

    def wait(self):
        self.playground._job.wait()
        assert not self.controls["Generate"].disabled
        assert self.controls["Stop"].disabled
        return self.playground.runs


def leaves(widget):
    if isinstance(widget, widgets.Box):
        for child in widget.children:
            yield from leaves(child)
    else:
        yield widget


@pytest.fixture
def reader(tiny):
    return Reader(tiny)


@pytest.fixture
def after_third_token(monkeypatch):
    """Arrange for something to happen in the middle of the first decoder's run."""

    def arrange(action):
        real = playground.stream_decoders

        def interrupted(*arguments, **options):
            for count, run in enumerate(real(*arguments, **options), start=1):
                yield run
                if count == 3:
                    action()

        monkeypatch.setattr(playground, "stream_decoders", interrupted)

    return arrange


def test_these_tests_know_every_control(reader):
    assert set(reader.controls) == {
        *("Prompt", "Temperature", "Top-k (0: off)", "Top-p", "Seed", "New tokens"),
        *("Preset", "Decoder", COMPARE, "Generate", "Stop"),
    }


def test_no_attribute_hides_one_that_ipywidgets_needs(reader):
    plain = widgets.VBox()
    assert not (vars(reader.playground).keys() - vars(plain).keys()) & set(dir(plain))


def test_generate_shows_the_text_and_both_lines(reader, tiny):
    runs = reader.generate()
    assert [run.decoder for run in runs] == [tiny.plan.decoder, "recompute"]
    assert reader.text.value.count(html.escape(tiny.generate(PROMPT, **DEFAULTS).text)) == 2
    assert "wrote the same tokens" in reader.status.value
    for trace, run in zip(reader.figure.data, runs, strict=True):
        assert list(trace.x) == [4, 5, 6, 7, 8]
        assert list(trace.y) == pytest.approx([1e3 * seconds for seconds in run.result.token_seconds[1:]])
    assert "Near 8 tokens" in reader.figure.layout.title.text
    assert "Live, on the CPU" in reader.figure.layout.title.subtitle.text


@pytest.mark.parametrize(
    ("label", "value", "option"),
    [
        ("Prompt", "Quite another start", {"prompt": "Quite another start"}),
        ("Prompt", "", {"prompt": ""}),
        ("Temperature", 0, {"temperature": 0}),
        ("Top-k (0: off)", 2, {"top_k": 2}),
        ("Top-k (0: off)", 0, {"top_k": None}),
        ("Top-p", 0.1, {"top_p": 0.1}),
        ("Seed", 7, {"seed": 7}),
        ("New tokens", 1, {"max_new_tokens": 1}),
    ],
)
def test_a_control_reaches_the_model(reader, tiny, label, value, option):
    expected = tiny.generate(**{"prompt": PROMPT, **DEFAULTS, **option}).tokens
    assert expected != tiny.generate(PROMPT, **DEFAULTS).tokens
    assert [run.result.tokens for run in reader.generate({label: value})] == [expected, expected]


@pytest.mark.parametrize("pair", [("recompute", "cached"), ("cached", "recompute"), ("graph", "recompute")])
def test_the_chosen_decoder_runs_and_then_its_opposite(reader, pair):
    assert tuple(run.decoder for run in reader.generate({"Decoder": pair[0]})) == pair
    assert tuple(trace.name.split(":")[0] for trace in reader.figure.data) == pair


def test_a_preset_brings_its_decoder(reader, tiny):
    assert reader.controls["Preset"].value == "fastest"
    assert reader.generate({"Preset": "baseline"})[0].decoder == "recompute"
    assert reader.generate({"Preset": "fastest"})[0].decoder == tiny.plan.decoder


def test_a_model_keeps_its_own_settings_until_a_preset_is_chosen(tiny):
    reader = Reader(tiny.using(precision="float16", fuse=False))
    assert reader.controls["Preset"].value == "yours"
    assert reader.generate({"New tokens": 2})[0].precision == "float16"
    assert reader.generate({"Preset": "baseline"})[0].precision == "float32"


def test_without_the_comparison_the_old_line_goes(reader):
    reader.generate()
    assert len(reader.generate({COMPARE: False})) == 1
    assert len(reader.figure.data) == 1
    assert "recompute" not in reader.text.value


def test_text_and_plot_are_drawn_while_the_tokens_arrive(reader, after_third_token, monkeypatch):
    monkeypatch.setattr(playground, "Throttle", lambda seconds: lambda work: work())
    seen = []
    after_third_token(lambda: seen.append((reader.text.value, len(reader.figure.data[0].x))))
    reader.generate()
    ((text, points),) = seen
    assert "3 new" in text
    assert points == 2


def test_quick_tokens_cause_few_redraws(reader):
    redraws = []
    reader.text.observe(redraws.append, "value")
    start = time.perf_counter()
    reader.generate({"New tokens": 100})
    assert 1 <= len(redraws) <= 2 + (time.perf_counter() - start) / playground._TEXT_SECONDS


def test_stop_keeps_what_was_written_and_the_next_run_is_whole(reader, after_third_token):
    midway, clicked = threading.Event(), threading.Event()
    after_third_token(lambda: (midway.set(), clicked.wait(30)))
    reader.controls["Generate"].click()
    assert midway.wait(30)
    assert reader.controls["Generate"].disabled
    assert not reader.controls["Stop"].disabled
    with pytest.raises(LabError, match="already generating"):
        reader.playground.run()
    reader.controls["Stop"].click()
    clicked.set()

    (stopped,) = reader.wait()
    assert "Stopped" in reader.status.value
    assert "4 new" in reader.text.value
    assert reader.generate()[0].result.tokens[:4] == stopped.result.tokens
    assert "Done" in reader.status.value


def test_an_interrupt_stops_a_run_and_frees_the_widget(reader, after_third_token):
    def interrupt():
        raise KeyboardInterrupt

    after_third_token(interrupt)
    with pytest.raises(KeyboardInterrupt):
        reader.playground.run()
    assert len(reader.wait()[0].result.tokens) == 3
    assert "Stopped" in reader.status.value


def test_a_cell_that_is_run_stops_a_generation_and_waits_for_it(reader, after_third_token, monkeypatch):
    shell = types.SimpleNamespace(events=EventManager(None, available_events))
    monkeypatch.setattr(background, "get_ipython", lambda: shell)
    midway = threading.Event()

    def dawdle():
        midway.set()
        while not reader.playground._job.stopped:
            time.sleep(0.01)

    after_third_token(dawdle)
    reader.controls["Generate"].click()
    assert midway.wait(30)
    shell.events.trigger("pre_run_cell", None)
    assert "because a cell was run" in reader.status.value and not reader.controls["Generate"].disabled


def test_a_prompt_that_fills_the_context_says_so(reader):
    reader.generate({"Prompt": " word" * 128})
    assert "Neither decoder wrote a token: the context is full" in reader.status.value
    assert "first after" not in reader.text.value


def test_an_error_appears_in_words_and_the_prompt_is_kept(reader):
    too_long = "word " * 200
    assert reader.generate({"Prompt": too_long}) == []
    assert 'role="alert"' in reader.status.value
    assert "128" in reader.status.value
    assert reader.controls["Prompt"].value == too_long
    with pytest.raises(LabError):
        reader.playground.run()
    assert len(reader.generate({"Prompt": PROMPT})) == 2
    assert "alert" not in reader.status.value


def test_an_unexpected_error_appears_too_as_text(reader, after_third_token):
    def fail():
        raise RuntimeError("<b>broken</b>")

    after_third_token(fail)
    reader.generate()
    assert "RuntimeError: &lt;b&gt;broken&lt;/b&gt;" in reader.status.value


def test_a_prompt_stays_text(reader):
    reader.generate({"Prompt": "<i>tilted</i> $x$"})
    assert "&lt;i&gt;tilted&lt;/i&gt; $x$" in reader.text.value
    assert "tilted" not in reader.figure.to_json()


@pytest.mark.parametrize("arguments", [{"model": "gpt2"}, {"prompt": [1]}, {"max_new_tokens": 0}])
def test_bad_arguments_are_named(tiny, arguments):
    with pytest.raises(LabError, match=next(iter(arguments))):
        views.Playground(**{"model": tiny, **arguments})


@pytest.mark.gpu
def test_the_button_runs_the_tuned_kernels_and_then_the_baseline():
    reader = Reader(gpt2lab.load("gpt2", device="cuda"))
    prompt = "Alan Turing theorized that computers would one day become"
    best = "megakernel" if "megakernel" in reader.controls["Decoder"].options else "graph"
    for preset, precision, decoder in [("fastest", "float16", best), ("baseline", "float32", "recompute")]:
        runs = reader.generate({"Prompt": prompt, "Preset": preset, "Temperature": 0})
        assert runs[0].result.text == " the most powerful machines on the"
        assert "wrote the same tokens" in reader.status.value
        assert (runs[0].precision, runs[0].decoder) == (precision, decoder)
        assert runs[0].machine != "the CPU"
