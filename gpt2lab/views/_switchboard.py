"""Every optimization of the whole model, each on a switch."""

import html
from typing import Any

import ipywidgets as widgets

from gpt2lab._errors import LabError
from gpt2lab.measure._ablation import OPS_TIMED
from gpt2lab.model._model import Model
from gpt2lab.model._plan import Plan
from gpt2lab.model._settings import DECODERS, PRESETS
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._variant import PRECISIONS
from gpt2lab.views import _theme
from gpt2lab.views._bars import panels, times
from gpt2lab.views._bench import Bench, ModelTime
from gpt2lab.views._controls import Measuring, dropdown
from gpt2lab.views._lesson_plot import model_panels

_SETTINGS: dict[str, tuple[Any, ...]] = {
    **{op: tuple(each.name for each in OPS[op].variants) for op in OPS_TIMED if op not in ("store_kv", "sample")},
    "precision": PRECISIONS,
    "fuse": (True, False),
    "overlap": (True, False),
    "decoder": DECODERS,
    "window": (32, 128, 512),
    "sinks": (1, 4),
    "alignment": (4, 16, 32, 128),
}
_WITHOUT_KERNELS = "decoder", "window", "sinks"  # the settings that mean something to NumPy
_PROMPT, _NEW_TOKENS = "Alan Turing theorized that computers would one day become", 32
_PRE = '<pre style="margin:4px 0;font-size:12px;line-height:1.4;white-space:pre-wrap">{}</pre>'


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
        self._known: dict[tuple[Bench, str], ModelTime] = {}
        self._preset = dropdown("preset", PRESETS, "280px", "128px")
        self._preset.value = preset
        self._switches = {}
        for name, values in _SETTINGS.items():
            options = [("-", None), *((str(value), value) for value in values)]
            self._switches[name] = dropdown(name, options, "280px", "128px")
            self._switches[name].value = settings.get(name)
        self._plan, self._text = widgets.HTML(), widgets.HTML()
        self._generate = widgets.Button(description="Generate", icon="play", disabled=model.tokenizer is None)
        self._generate.on_click(self._write)
        rows = [[self._preset, self._bench], list(self._switches.values())]
        self._start(rows, self._plan, widgets.HBox([self._generate, self._text]))

    @property
    def settings(self) -> dict[str, Any]:
        """The switches that are set, as keywords of `Model.using`."""
        return {name: switch.value for name, switch in self._switches.items() if switch.value is not None}

    def _redraw(self) -> None:
        self.times, self._plan.value, self._text.value = {}, "", ""
        bench, preset = self._bench.value, self._preset.value
        plan = self._using(bench, preset, self.settings).plan  # conflicts show before anything is timed
        wanted = {"baseline": ("baseline", {}), "yours": (preset, self.settings), "fastest": ("fastest", {})}
        self.times = {name: self._time(bench, name, *each) for name, each in wanted.items()}

        baseline, yours = self.times["baseline"], self.times["yours"]
        prefill = times(baseline.prefill_microseconds / yours.prefill_microseconds)
        finding = f"Yours is {prefill} as fast as baseline in prefill"
        if baseline.decode_microseconds and yours.decode_microseconds:
            finding += f", and {times(baseline.decode_microseconds / yours.decode_microseconds)} in decode"
        note = "A modelled time is a sum of recorded kernel times: cached equals graph, and overlap does nothing."
        if yours.decode_microseconds is None and plan.decoder == "megakernel":
            note = "The megakernel cannot be modelled, and this one was not recorded. Choose the decoder graph."
        elif yours.decode_microseconds is None:
            note = "A decode step that uses matmul cannot be modelled, and this one was not recorded. Choose a matvec."
        colours = {"yours": _theme.colour("cached")}
        bars = [(name, colours.get(name, _theme.colour(name)), time) for name, time in self.times.items()]
        self._canvas.draw(panels(finding, note if bench.recording else "Decode is at batch 1.", model_panels(bars)))
        self._plan.value = _PRE.format(html.escape(f"{_call(preset, self.settings)}\n{_kernels(plan)}"))

    def _using(self, bench: Bench, preset: str, settings: dict[str, Any]) -> Model:
        return bench.model(self._model).using("fastest", precision="float16").using(preset, **settings)

    def _time(self, bench: Bench, name: str, preset: str, settings: dict[str, Any]) -> ModelTime:
        key = bench, _call(preset, settings)
        if key not in self._known:
            self._say(f"Timing {name}. A kernel is compiled the first time that it is used...")
            self._known[key] = bench.time_model(self._using(bench, preset, settings))
        return self._known[key]

    def _write(self, _button: object) -> None:
        """Greedy, so that a change of text is the settings' doing."""
        with self._in_words():
            self._say("Generating...")
            if self._model.device == "cpu":
                heeded = {name: self.settings.get(name) for name in _WITHOUT_KERNELS}
                where = "NumPy on the cpu, which heeds only decoder, window and sinks"
                if heeded["decoder"] == "megakernel":
                    heeded["decoder"], where = "cached", f"{where}, and has cached in place of the megakernel"
                model = self._model.using(**heeded)
            else:
                model, where = self._model.using(self._preset.value, **self.settings), self._model.device
            text = model.generate(_PROMPT, max_new_tokens=_NEW_TOKENS, temperature=0).text
            self._text.value = _PRE.format(html.escape(f"{_PROMPT}{text}\n({where})"))


def _call(preset: str, settings: dict[str, Any]) -> str:
    return f"model.using({', '.join([repr(preset), *(f'{name}={value!r}' for name, value in settings.items())])})"


def _kernels(plan: Plan) -> str:
    """What runs, once the switches that are not set have yielded to those that are."""
    phases = {"prefill": plan.prefill, "decode": plan.decode}
    lines = [f"  {plan.precision}, decoder {plan.decoder}, {'fused' if plan.fuse else 'unfused'}"]
    for phase, kernels in phases.items():
        names = (
            "decoder/megakernel" if name == "megakernel" else f"{op}/{name}"
            for op, name in kernels.items()
            if op in _SETTINGS
        )
        lines.append(f"  {phase + ':':8} " + " ".join(dict.fromkeys(names)))
    return "\n".join(lines)
