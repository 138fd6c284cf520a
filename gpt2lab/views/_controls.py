"""What the widgets that measure have in common: a choice of source, a line of progress, and errors in words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._sources import sources
from gpt2lab.views._still import Canvas
from gpt2lab.views._transcript import message


class Measuring(widgets.VBox):
    """A subclass makes its controls, writes `_redraw`, and calls `_start`."""

    def __init__(self) -> None:
        super().__init__(layout={"max_width": "1000px"})
        self._source = dropdown("Times", [(each.label, each) for each in sources()])
        self._status = widgets.HTML()
        self._canvas = Canvas()
        self._busy = False

    @property
    def figure(self) -> go.Figure | None:
        """The figure on show."""
        return self._canvas.figure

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
                self._redraw()

    @contextmanager
    def _in_words(self) -> Iterator[None]:
        """A callback's traceback reaches nobody. The old figure goes, because it no longer answers the controls."""
        self._busy = True
        try:
            yield
            self._say("")
        except (Exception, KeyboardInterrupt) as error:
            words = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
            self._status.value = message(words, error=True)
            self._canvas.draw(None)
            if not isinstance(error, LabError):
                raise
        finally:
            self._busy = False


def dropdown(description: str, options: Sequence[Any], width: str = "auto", label: str = "52px") -> widgets.Dropdown:
    style = {"description_width": label}
    return widgets.Dropdown(description=description, options=options, style=style, layout={"width": width})
