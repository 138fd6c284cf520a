"""A window and its sinks: the tiles that they skip, the time that this saves, and what it costs the model."""

from functools import partial

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.files import DATA, read_text
from gpt2lab.measure.kernel.case import case_for
from gpt2lab.measure.recorded.store import recordings
from gpt2lab.model.model import load
from gpt2lab.ops.catalogue import variant
from gpt2lab.ops.variant import Variant
from gpt2lab.views import style
from gpt2lab.views.alike import Time
from gpt2lab.views.figures.attention_mask import MaskTiles, mask_figure, mask_tiles
from gpt2lab.views.figures.panels import Bar, Panel, panels, times_panel
from gpt2lab.views.still import Canvas
from gpt2lab.views.widgets.controls import Measuring, dropdown, message

_Mask = tuple[int | None, int]  # a window and its sinks

_FULL: _Mask = None, 0
_NO_WINDOW = -1  # a Dropdown whose value is None goes blank
_TOKENS = 4096  # in the batch that is timed, whatever T is
_CONTEXT = 1024
_COLOURS = style.DARK, style.BLUE  # of no window, and of the chosen one


def attention_mask(T: int = 1024, *, window: int | None = None, sinks: int = 0) -> "MaskExplorer":
    """A widget of the tiles that `flash` and `flash_simt` load for T tokens, with the mask's time and perplexity."""
    mask_tiles(variant("attention", "flash"), T, window, sinks)  # bad arguments fail here, before they are options
    return MaskExplorer(T, window, sinks)


class MaskExplorer(Measuring):
    """`tiles`, `times` and `perplexities` are the data on show. `figure` is the mask, and `costs` the figure below."""

    tiles: MaskTiles

    def __init__(self, T: int, window: int | None, sinks: int) -> None:
        super().__init__()
        self.times: dict[_Mask, Time] = {}
        self.perplexities: dict[_Mask, float] = {}
        self._computed: dict[_Mask, float] = {}
        windows = [(str(each), each) for each in sorted({0, 32, 64, 128, 256, 512, window or 0})]
        self._kernel = dropdown("Kernel", ["flash", "flash_simt"])
        self._length = dropdown("T", sorted({128, 256, 512, 1024, 2048, 4096, T}))
        self._window = dropdown("Window", [("none", _NO_WINDOW), *windows])
        self._sinks = dropdown("Sinks", sorted({0, 1, 4, 64, 65, sinks}))
        self._length.value, self._sinks.value = T, sinks
        self._window.value = _NO_WINDOW if window is None else window
        self._costs, self._notes = Canvas(), widgets.HTML()
        self._compute = widgets.Button(description="Compute its perplexity", icon="play", layout={"width": "auto"})
        self._compute.on_click(self._score)
        rows = [[self._kernel, self._length, self._window, self._sinks], [self._source]]
        self._start(rows, self._costs, self._notes, widgets.HBox([self._compute]))

    @property
    def costs(self) -> go.Figure | None:
        return self._costs.figure

    def _masks(self) -> list[_Mask]:
        return [_FULL] if self._window.value == _NO_WINDOW else [_FULL, (self._window.value, self._sinks.value)]

    def _redraw(self) -> None:
        kernel, T, masks = variant("attention", self._kernel.value), self._length.value, self._masks()
        self._sinks.disabled = len(masks) == 1  # with no window, the first keys are visible anyway
        self.times, self._notes.value, self._compute.layout.display = {}, "", "none"
        self._costs.draw(None)
        self.tiles = mask_tiles(kernel, T, *masks[-1])
        self._canvas.draw(mask_figure(self.tiles))

        batch = max(1, _TOKENS // T)
        self.times, notes = self._times(kernel, batch, T, masks)
        self.perplexities, scored_on = self._perplexities(masks)
        if not self.perplexities:
            notes.append(f"No recording has this mask's perplexity. GPT-2 can compute it on {_CONTEXT:,} tokens.")
            self._compute.layout.display = None
        timed, scored = [], []
        for mask, colour in zip(masks, _COLOURS, strict=False):
            time, score = self.times.get(mask), self.perplexities.get(mask)
            timed.append((_name(mask), colour, time.microseconds if time else None))
            scored.append(Bar(_name(mask), score, style.figures(score) if score else "not computed", colour))
        grid = [
            times_panel(f"{kernel.name}'s time, a layer", style.origin(self.times.values()), timed),
            Panel("GPT-2's perplexity", scored_on, "Lower is better", scored),
        ]
        sizes = f"The time is of {batch} x {T:,} tokens and 12 heads. Perplexity is in contexts of {_CONTEXT:,}."
        self._costs.draw(panels(self._finding(masks[-1]), sizes, grid))
        self._notes.value = "".join(map(message, notes))

    def _times(self, kernel: Variant, B: int, T: int, masks: list[_Mask]) -> tuple[dict[_Mask, Time], list[str]]:
        shapes = [{"B": B, "T": T, "H": 12, "D": 64, "window": window, "sinks": sinks} for window, sinks in masks]
        cases = [case_for(kernel, shape) for shape in shapes]
        source = self._memory.source_of_all(self._chosen_source(), cases)
        if reason := source.why_not(cases[-1]):
            return {}, [reason]
        times = dict(zip(masks, map(partial(self._memory.time, source, kernel.name), cases), strict=True))
        return times, self._known_error(times.values())

    def _perplexities(self, masks: list[_Mask]) -> tuple[dict[_Mask, float], str]:
        """All of one model and one text, and where they come from."""
        recorded = [each for recording in recordings() for each in recording.perplexities if each.model == "gpt2"]
        for one in (each for each in recorded if (each.window, each.sinks) == masks[-1]):
            same = [each for each in recorded if (each.text_hash, each.tokens) == (one.text_hash, one.tokens)]
            scores = {(each.window, each.sinks): each.perplexity for each in same if each.text == one.text}
            if all(mask in scores for mask in masks):
                return {mask: scores[mask] for mask in masks}, f"recorded, on {one.tokens:,} tokens of {one.text}"
        if all(mask in self._computed for mask in masks):
            return {mask: self._computed[mask] for mask in masks}, f"live, on {_CONTEXT:,} tokens of the lab's prose"
        return {}, "not recorded"

    def _score(self, _button: object) -> None:
        with self._in_words():
            model = self._memory.once(("gpt2",), lambda: load("gpt2"), "Loading GPT-2")
            assert model.tokenizer is not None
            ids = model.tokenizer.encode(read_text(DATA / "prose.txt"))[:_CONTEXT]
            for window, sinks in (mask for mask in self._masks() if mask not in self._computed):
                self._say(f"Scoring the text with {_name((window, sinks))}...")
                self._computed[window, sinks] = model.using(window=window, sinks=sinks).perplexity(ids)
            self._redraw()

    def _finding(self, mask: _Mask) -> str:
        if not self.times:
            return "This card has no time of this kernel"
        time, about = self.times[mask], "an estimated " * (self.times[mask].origin == "estimated")
        if mask == _FULL:
            return f"With no window, it takes {about}{style.duration(time.microseconds)}"
        finding = f"This mask takes {about}{time.microseconds / self.times[_FULL].microseconds:.0%} of the time"
        if self.perplexities:
            finding += f", at {style.times(self.perplexities[mask] / self.perplexities[_FULL])} the perplexity"
        return finding


def _name(mask: _Mask) -> str:
    window, sinks = mask
    return "no window" if window is None else f"window {window}, {style.counted(sinks, 'sink')}"
