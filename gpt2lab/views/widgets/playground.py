"""The generation widget: controls, streaming text and a live plot, over `stream_decoders`."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.model.decoders import CACHED, RECOMPUTE
from gpt2lab.model.model import Model
from gpt2lab.model.settings import DECODERS, PRESETS
from gpt2lab.views.figures.decoder_runs import DecoderRun, count_prompt, plot_decoders, stream_decoders
from gpt2lab.views.still import Canvas, Live, toggles
from gpt2lab.views.widgets.background import Job
from gpt2lab.views.widgets.controls import agreement, message, transcript

_TEXT_SECONDS, _PLOT_SECONDS = 0.15, 1.5  # between redraws, which the browser may do on the model's own cores
_REST_PER_SECOND_OF_WORK = 20


class Throttle:
    """Skips a call that comes within `seconds` of the last, or that would give calls over a twentieth of the time."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self._seconds = seconds
        self._clock = clock
        self._due = clock() + seconds

    def __call__(self, work: Callable[[], object]) -> None:
        start = self._clock()
        if start >= self._due:
            work()
            end = self._clock()
            self._due = end + max(self._seconds, _REST_PER_SECOND_OF_WORK * (end - start))


class Playground(Live):
    """Type a prompt, watch its continuation stream, and see each token's time with and without the KV cache."""

    def __init__(
        self, model: Model, *, prompt: str = "The old lighthouse keeper opened the door and", max_new_tokens: int = 32
    ) -> None:
        if not isinstance(prompt, str):
            raise LabError(f"The prompt must be one str, not {type(prompt).__name__}.")
        count_prompt(model, prompt)
        if not isinstance(max_new_tokens, int) or not 1 <= max_new_tokens <= model.config.context:
            raise LabError(f"max_new_tokens must be from 1 to {model.config.context}, not {max_new_tokens!r}.")
        self._models, preset = _models_on_offer(model)
        self._runs: dict[str, DecoderRun] = {}
        self._job = Job()

        self._prompt = widgets.Textarea(prompt, rows=2, **_labelled("Prompt", width="auto"))
        self._options = {
            "temperature": widgets.FloatSlider(0.8, min=0, max=2, step=0.05, **_labelled("Temperature")),
            "top_k": widgets.IntSlider(40, min=0, max=200, **_labelled("Top-k (0: off)")),
            "top_p": widgets.FloatSlider(1, min=0.05, max=1, step=0.05, **_labelled("Top-p")),
            "max_new_tokens": widgets.IntSlider(
                max_new_tokens, min=1, max=model.config.context, **_labelled("New tokens")
            ),
            "seed": widgets.IntText(0, **_labelled("Seed", width="190px")),
        }
        self._preset = toggles(options=tuple(self._models), value=preset, **_labelled("Preset"))
        self._decoder = toggles(options=_decoders_on_offer(model), value=model.plan.decoder, **_labelled("Decoder"))
        self._run_both = widgets.Checkbox(True, description="Run both with and without the KV cache", indent=False)
        self._generate = widgets.Button(description="Generate", icon="play", button_style="primary")
        self._stop = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._status = widgets.HTML(message("Press Generate."), layout={"flex": "1", "margin": "6px 0 0 12px"})
        self._text = widgets.HTML(transcript(prompt, self._decoders(), []))
        self._canvas = Canvas(plot_decoders([]))

        self._preset.observe(self._follow_preset, "value")
        self._generate.on_click(lambda _: self._job.start(lambda: self._work(in_background=True)))
        self._stop.on_click(lambda _: self._job.stop())
        super().__init__(self._rows(), layout={"max_width": "1000px"})

    @property
    def runs(self) -> list[DecoderRun]:
        """The data on show, as `time_decoders` would return it."""
        return list(self._runs.values())

    @property
    def figure(self) -> go.Figure | None:
        """The figure on show."""
        return self._canvas.figure

    def run(self) -> None:
        """Generate as the button does, but wait for the end. An interrupt stops it; an error is shown and raised."""
        if not self._job.run(lambda: self._work(in_background=False)):
            raise LabError("This playground is already generating. Press Stop, or wait for it to finish.")

    def close(self) -> None:
        if job := getattr(self, "_job", None):  # also called on a widget whose arguments were refused
            job.stop()
        super().close()

    def _rows(self) -> list[widgets.Widget]:
        temperature, top_k, top_p, max_new_tokens, seed = self._options.values()
        self._run_both.layout.margin = "2px 2px 2px 100px"
        columns = [
            widgets.VBox([temperature, top_k, top_p, seed], layout={"flex": "1 1 300px"}),
            widgets.VBox([max_new_tokens, self._preset, self._decoder, self._run_both], layout={"flex": "1 1 500px"}),
        ]
        return [
            self._prompt,
            widgets.HBox(columns, layout={"flex_flow": "row wrap", "margin": "6px 0"}),
            widgets.HBox([self._generate, self._stop, self._status], layout={"margin": "0 0 10px 0"}),
            self._text,
            self._canvas,
        ]

    def _follow_preset(self, _change: object) -> None:
        self._decoder.value = self._models[self._preset.value].plan.decoder

    def _decoders(self) -> list[str]:
        """The chosen decoder, and then its opposite."""
        chosen = self._decoder.value
        opposite = (RECOMPUTE if DECODERS[chosen].keeps_cache else CACHED).name
        return [chosen, opposite] if self._run_both.value else [chosen]

    def _work(self, *, in_background: bool) -> None:
        """One press of Generate, from locking the buttons to freeing them."""
        try:
            self._generate.disabled, self._stop.disabled = True, not in_background
            self._status.value = message("Generating..." + ("" if in_background else " Interrupt the kernel to stop."))
            self._status.value = message(self._stream())
        except KeyboardInterrupt:
            self._status.value = message("Stopped.")
            raise
        except Exception as error:  # on a thread, a traceback would reach nobody
            words = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
            self._status.value = message(words, error=True)
            if not in_background:
                raise
        finally:
            self._generate.disabled, self._stop.disabled = False, True

    def _stream(self) -> str:
        """Draw the runs as they grow, and return how they ended, in words."""
        prompt, decoders = self._prompt.value, self._decoders()
        options = {name: control.value for name, control in self._options.items()}
        options["top_k"] = options["top_k"] or None

        def draw_text() -> None:
            self._text.value = transcript(prompt, decoders, self.runs)

        def draw_plot() -> None:
            self._canvas.draw(plot_decoders(self.runs))

        self._runs = {}
        draw_text()
        draw_plot()
        now_and_then, rarely = Throttle(_TEXT_SECONDS), Throttle(_PLOT_SECONDS)
        try:
            with closing(stream_decoders(self._models[self._preset.value], prompt, decoders, **options)) as updates:
                for run in updates:
                    self._runs[run.decoder] = run
                    if self._job.stopped:
                        return self._job.stopped
                    now_and_then(draw_text)
                    rarely(draw_plot)
        finally:
            draw_text()
            draw_plot()
        return f"Done. {agreement(*self.runs)}" if len(decoders) == 2 else "Done."


def _models_on_offer(model: Model) -> tuple[dict[str, Model], str]:
    """The presets, and which to start from. A model with its own settings is offered too, so that they still run."""
    models = {preset: model.using(preset) for preset in sorted(PRESETS)}
    own = model.using(decoder=None)  # which has buttons of its own
    for preset in PRESETS:
        if own.plan == models[preset].plan:
            return {**models, preset: own}, preset  # an edited kernel may keep its name, so `own` is the one to run
    return {**models, "yours": model}, "yours"


def _decoders_on_offer(model: Model) -> tuple[str, ...]:
    return tuple(name for name, decoder in DECODERS.items() if not decoder.why_not(model.config, model.weights.device))


def _labelled(description: str, width: str = "96%") -> dict[str, Any]:
    return {"description": description, "style": {"description_width": "90px"}, "layout": {"width": width}}
