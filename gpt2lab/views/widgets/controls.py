"""What the widgets share: a choice of source, a line of progress, and HTML in which users' text stays text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.explanation import known_error
from gpt2lab.measure.sources import EstimatedSource, cards, sources
from gpt2lab.views import style
from gpt2lab.views.alike import AnySource, Memory
from gpt2lab.views.figures.decoder_runs import DecoderRun
from gpt2lab.views.still import Canvas, Live
from gpt2lab.views.style import figures

_MUTED = "color: var(--jp-ui-font-color2, GrayText)"
_ERROR = "color: #a61b1b; background: #fdeceb; padding: 2px 8px"  # with its own background, for either theme
_ENDINGS = {"eos": "ended by the model", "context": "the context is full"}


def message(text: str, *, error: bool = False) -> str:
    return _block(escape(text), _ERROR if error else _MUTED, role="alert" if error else "status")


def transcript(prompt: str, decoders: Sequence[str], runs: Sequence[DecoderRun]) -> str:
    """A card for each decoder, side by side. One that has not started shows the prompt alone."""
    started = {run.decoder: run for run in runs}
    cards = "".join(_card(prompt, decoder, started.get(decoder)) for decoder in decoders)
    return f'<div style="display: flex; gap: 16px">{cards}</div>'


def agreement(first: DecoderRun, second: DecoderRun) -> str:
    """Whether two finished runs wrote the same tokens, in words."""
    ours, theirs = first.result.tokens, second.result.tokens
    if not ours and not theirs:
        why = _ENDINGS.get(first.result.finish_reason or "")
        return "Neither decoder wrote a token" + (f": {why}." if why else ".")
    if ours == theirs:
        return "Both decoders wrote the same tokens."
    shared = next((index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    fork = 1 + (min(len(ours), len(theirs)) if shared is None else shared)
    return f"The texts part at new token {fork}. Decoders round differently, which can tip a near tie."


def _card(prompt: str, decoder: str, run: DecoderRun | None) -> str:
    heading = _block(f'<b>{escape(decoder)}</b> <span style="{_MUTED}">{_summary(run)}</span>', "margin-bottom: 8px")
    continuation = escape(run.result.text) if run else ""
    text = _block(f'<span style="{_MUTED}">{escape(prompt)}</span>{continuation}', "margin-bottom: auto")
    # A reversed column keeps its end in view as the text grows, with no script.
    window = (
        f'<div style="display: flex; flex-direction: column-reverse; height: 10.5em; overflow-y: auto">{text}</div>'
    )
    css = f"flex: 1; min-width: 0; padding: 4px 10px; border-left: 4px solid {style.colour(decoder)}"
    return f'<div style="{css}">{heading}{window}</div>'


def _summary(run: DecoderRun | None) -> str:
    if run is None:
        return ""
    result = run.result
    parts = [f"{len(result.tokens):,} new"]
    if result.tokens:
        parts.append(f"first after {figures(1e3 * result.seconds_to_first_token)} ms")
    if run.step_seconds:
        parts.append(f"then {figures(result.tokens_per_second)} tokens/s")
    if result.finish_reason in _ENDINGS:
        parts.append(_ENDINGS[result.finish_reason])
    return ", ".join(parts)


def _block(markup: str, css: str, role: str = "none") -> str:
    """The two classes keep MathJax 2 and 3 from reading dollars and backslashes as TeX."""
    css = f"white-space: pre-wrap; word-break: normal; overflow-wrap: anywhere; line-height: 1.5; {css}"
    return f'<div class="tex2jax_ignore mathjax_ignore" role="{role}" style="{css}">{markup}</div>'


class Measuring(Live):
    """A subclass makes its controls, writes `_redraw`, and calls `_start`."""

    def __init__(self) -> None:
        super().__init__(layout={"max_width": "1000px"})
        self._sources = sources()
        measured = [(each.label, each) for each in self._sources]
        self._source = dropdown("Times", [*measured, *((f"estimated, {card}", card) for card in cards())])
        self._memory = Memory(self._say)
        self._status = widgets.HTML()
        self._canvas = Canvas()
        self._busy = False

    @property
    def figure(self) -> go.Figure | None:
        """The figure on show."""
        return self._canvas.figure

    def _chosen_source(self) -> AnySource:
        chosen = self._source.value
        return (
            self._memory.once(("card", chosen), lambda: EstimatedSource(chosen)) if isinstance(chosen, str) else chosen
        )

    def _known_error(self, results: Iterable[Any]) -> list[str]:
        """A note, if any of these is an estimate."""
        if not any(each and each.origin == "estimated" for each in results):
            return []
        return [known_error(self._memory.estimates(self._chosen_source()).rates)]

    def _redraw(self) -> None:
        raise NotImplementedError

    def _start(self, rows: Sequence[Sequence[widgets.Widget]], *below: widgets.Widget) -> None:
        for row in rows:
            for control in row:
                control.observe(self._answer, "value")
        boxes = [widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        self.children = [*boxes, self._status, self._canvas, *below]
        self._answer()

    def _say(self, progress: str) -> None:
        self._status.value = message(progress) if progress else ""

    def _answer(self, _change: object = None) -> None:
        if not self._busy:  # a redraw may itself move a control
            with self._in_words():
                try:
                    self._redraw()
                except BaseException:
                    self._canvas.draw(None)  # the old figure no longer answers the controls
                    raise

    @contextmanager
    def _in_words(self) -> Iterator[None]:
        """A callback's traceback reaches nobody."""
        self._busy = True
        try:
            yield
            self._say("")
        except (Exception, KeyboardInterrupt) as error:
            words = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
            self._status.value = message(words, error=True)
            if not isinstance(error, LabError):
                raise
        finally:
            self._busy = False


def dropdown(description: str, options: Sequence[Any], width: str = "auto", label: str = "52px") -> widgets.Dropdown:
    look = {"description_width": label}
    return widgets.Dropdown(description=description, options=options, style=look, layout={"width": width})
