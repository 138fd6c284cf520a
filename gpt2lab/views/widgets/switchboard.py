"""Every optimization of the whole model, each on a switch."""

import html
from functools import partial
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.comparison import divergence, scored_ids
from gpt2lab.measure.model_results import ModelTime
from gpt2lab.measure.whole_model.ablation import OPS_TIMED
from gpt2lab.model.model import Model
from gpt2lab.model.plan import Plan
from gpt2lab.model.settings import DECODERS, PRESETS
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import PRECISIONS
from gpt2lab.views import style
from gpt2lab.views.alike import AnySource
from gpt2lab.views.figures.panels import model_panels, panels
from gpt2lab.views.style import times, with_precision
from gpt2lab.views.widgets.controls import Measuring, dropdown, message

_SETTINGS: dict[str, tuple[Any, ...]] = {
    **{op: tuple(each.name for each in OPS[op].variants) for op in OPS_TIMED if op not in ("store_kv", "sample")},
    "precision": tuple(PRECISIONS),
    "weights": ("int8", "int4"),
    "fuse": (True, False),
    "overlap": (True, False),
    "decoder": tuple(DECODERS),
    "window": (32, 128, 512),
    "sinks": (1, 4),
    "alignment": (4, 16, 32, 128),
}
_LISTED = *_SETTINGS, "quantized_matvec"
_SCORED = 128  # tokens, on which rounded weights are compared with the model's own
_WITHOUT_KERNELS = "weights", "decoder", "window", "sinks"  # the settings that mean something to NumPy
_PROMPT, _NEW_TOKENS = "Alan Turing theorized that computers would one day become", 32
_MENU = "264px", "116px"  # the widths of a switch and of its label: three fit a row at 1280 pixels
_UNSET = "-"  # a Dropdown whose value is None goes blank
_PRE = (
    '<pre class="tex2jax_ignore mathjax_ignore" style="margin:4px 0;font-size:12px;line-height:1.4;'
    'white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere">{}</pre>'
)


def switchboard(model: Model, preset: str = "baseline", **settings: Any) -> "Switchboard":
    """A menu for each setting of `model.using`, with the model's speed between that of `baseline` and `fastest`.

    `preset` and `settings` are where the switches start.
    """
    if not isinstance(model, Model):
        raise LabError(f"switchboard takes a model from gpt2lab.load, not {model!r}.")
    for name, value in {"preset": preset, **settings}.items():
        allowed = {"preset": PRESETS, **_SETTINGS}.get(name)
        if allowed is None:
            raise LabError(f"The switchboard has no switch {name!r}. It has: {', '.join(_SETTINGS)}.")
        if value not in allowed:
            raise LabError(f"The switch {name} has no position {value!r}. It has: {', '.join(map(str, allowed))}.")
    return Switchboard(model, preset, settings)


class Switchboard(Measuring):
    """`times` is the data on show, and `figure` the figure."""

    def __init__(self, model: Model, preset: str, settings: dict[str, Any]) -> None:
        super().__init__()
        self.times: dict[str, ModelTime] = {}
        self._model = model.using(window=None, sinks=None, alignment=None)
        self._preset = dropdown("preset", list(PRESETS), *_MENU)
        self._preset.value = preset
        self._switches = {}
        for name, values in _SETTINGS.items():
            options = [(_UNSET, _UNSET), *((str(value), value) for value in values)]
            self._switches[name] = dropdown(name, options, *_MENU)
            self._switches[name].value = settings.get(name, _UNSET)
        self._notes, self._plan, self._text = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._generate = widgets.Button(description="Generate", icon="play", layout={"flex": "none"})
        self._generate.on_click(self._write)
        rows = [[self._preset, self._source], list(self._switches.values())]
        self._start(rows, self._notes, self._plan, widgets.HBox([self._generate, self._text]))

    @property
    def settings(self) -> dict[str, Any]:
        """The switches that are set, as keywords of `Model.using`."""
        return {name: switch.value for name, switch in self._switches.items() if switch.value != _UNSET}

    def _redraw(self) -> None:
        self.times, self._plan.value, self._text.value, self._notes.value = {}, "", "", ""
        source, preset = self._chosen_source(), self._preset.value
        self._generate.disabled = True  # for as long as the switches conflict
        plan = self._using(preset, self.settings, source).plan
        self._generate.disabled = self._model.tokenizer is None
        wanted = {"baseline": ("baseline", {}), "yours": (preset, self.settings), "fastest": ("fastest", {})}
        models = {_call(*each): partial(self._using, *each) for each in wanted.values()}
        timed = self._memory.model_times(source, models)
        self.times = {name: timed[_call(*each)] for name, each in wanted.items()}

        self._canvas.draw(_figure(self.times, preset if self.settings else "baseline"))
        self._plan.value = _PRE.format(html.escape(f"{_call(preset, self.settings)}\n{_kernels(plan)}"))
        phases = [(name, each) for name, time in self.times.items() for each in (time.prefill, time.decode)]
        notes = [f"{name}: {each.why_none}" for name, each in phases if each.why_none]
        notes += self._known_error(each for _, each in phases)
        if plan.weights and self._model.tokenizer:
            loss = partial(self._loss, plan.weights)
            notes.append(self._memory.once(("loss", plan.weights), loss, f"Rounding the weights to {plan.weights}"))
        self._notes.value = "".join(map(message, dict.fromkeys(notes)))

    def _loss(self, weights: str) -> str:
        """What rounded weights change, which no time shows."""
        model = self._model.using("fastest")
        ids, kind = scored_ids(model, min(_SCORED, model.config.context))
        kl, agreement = divergence(model.logits(ids), model.using(weights=weights).logits(ids))
        return (
            f"With {weights} weights the mean KL divergence is {kl:.1e} nats, and the likeliest token is the same at "
            f"{agreement:.0%} of positions: live, on {len(ids)} {kind}."
        )

    def _using(self, preset: str, settings: dict[str, Any], source: AnySource) -> Model:
        return source.model(self._model).using("fastest", precision="float16").using(preset, **settings)

    def _write(self, _button: object) -> None:
        """Greedy, so that a change of text is the settings' doing."""
        if self._generate.disabled:  # a click may be on its way while a switch moves
            return
        with self._in_words():
            self._say("Generating...")
            if self._model.device == "cpu":
                heeded = {name: self.settings.get(name) for name in _WITHOUT_KERNELS}
                where = "NumPy on the cpu, which heeds only weights, decoder, window and sinks"
                if heeded["decoder"] and DECODERS[heeded["decoder"]].persistent:
                    heeded["decoder"], where = "cached", f"{where}, and has cached in place of the megakernel"
                model = self._model.using(**heeded)
            else:
                model, where = self._model.using(self._preset.value, **self.settings), self._model.device
            text = model.generate(_PROMPT, max_new_tokens=_NEW_TOKENS, temperature=0).text
            self._text.value = _PRE.format(html.escape(f"{_PROMPT}{text}\n({where})"))


def _figure(timed: dict[str, ModelTime], preset: str) -> go.Figure:
    """The title sets yours against that preset."""
    mixed = len({time.precision for time in timed.values()}) > 1
    colours = {"yours": style.colour("cached")}
    bars = [
        (with_precision(name, time.precision) if mixed else name, colours.get(name, style.colour(name)), time)
        for name, time in timed.items()
    ]
    start, yours = timed[preset], timed["yours"]
    phases = {"prefill": (start.prefill, yours.prefill), "decode": (start.decode, yours.decode)}
    speedups = [
        f"{'about ' * (after.origin == 'estimated')}{times(before.microseconds / after.microseconds)} in {phase}"
        for phase, (before, after) in phases.items()
        if before.microseconds and after.microseconds
    ]
    name = "Your speedup" if yours.precision == start.precision else f"Your speedup in {yours.precision}"
    finding = f"{name} over {preset}: {', and '.join(speedups)}" if speedups else "No times to compare"
    by_graph = " A megakernel has no estimate, so the graph stands in for it." * (yours.decode.origin == "estimated")
    return panels(finding, f"Decode is at batch 1.{by_graph}", model_panels(bars))


def _call(preset: str, settings: dict[str, Any]) -> str:
    return f"model.using({', '.join([repr(preset), *(f'{name}={value!r}' for name, value in settings.items())])})"


def _kernels(plan: Plan) -> str:
    """What runs. The settings that have no switch set were chosen to fit those that have."""
    phases = {"prefill": plan.prefill, "decode": plan.decode}
    weights = f" on {plan.weights} weights" if plan.weights else ""
    lines = [f"  {plan.precision}{weights}, decoder {plan.decoder}, {'fused' if plan.fuse else 'unfused'}"]
    for phase, kernels in phases.items():
        replaced = DECODERS[plan.decoder].replaces if phase == "decode" else ()
        names = (f"{'decoder' if op in replaced else op}/{name}" for op, name in kernels.items() if op in _LISTED)
        lines.append(f"  {phase + ':':8} " + " ".join(dict.fromkeys(names)))
    return "\n".join(lines)
