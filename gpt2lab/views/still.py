"""How views reach the page, live and as still pictures.

A view returns a Plotly figure, an `Html`, or a box of ipywidgets that draws its figures on a `Canvas`. It need do
nothing more for its still picture: after each cell, `make notebooks` asks for the `parts` of each widget on show, and
renders the figures itself. So a kernel needs neither kaleido nor a browser.
"""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

PLOTLY_MIME = "application/vnd.plotly.v1+json"


@dataclass(frozen=True, repr=False)
class Html:
    """Markup for a notebook, and the same as text for a terminal. Styles must be inline: a stored page loses others."""

    markup: str
    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.markup


class Canvas(widgets.Output):
    """A widget that shows one figure at a time. A redraw is one small message, and may come from any thread."""

    def __init__(self, figure: go.Figure | None = None) -> None:
        super().__init__(layout={"width": "100%"})
        self.draw(figure)

    def draw(self, figure: go.Figure | None) -> None:
        """Replace the figure. None leaves the canvas empty."""
        self.figure = figure
        height = None if figure is None else figure.layout.height
        self.layout.min_height = f"{height}px" if height else None  # so that the page does not jump meanwhile
        bundles = [] if figure is None else [figure._repr_mimebundle_()]
        self.outputs = tuple({"output_type": "display_data", "data": each, "metadata": {}} for each in bundles)


def parts(model_id: str) -> str:
    """What a widget shows now, as a JSON list of MIME bundles: its controls in words, then its figures and text."""
    shown = list(_leaves(widgets.widget_serialization["from_json"](f"IPY_MODEL_{model_id}", None)))
    settings = " · ".join(filter(None, map(_setting, shown)))
    caption = f"A still picture: run the cell for the live controls. {settings}"
    bundles = [{"text/html": f'<small style="color:#5f6b78">{html.escape(caption)}</small>', "text/plain": caption}]
    return json.dumps(bundles + [bundle for widget in shown for bundle in _bundles(widget)])


def _leaves(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    if getattr(widget.layout, "display", None) == "none":  # the layout of a FigureWidget is Plotly's
        return
    if isinstance(widget, widgets.Box):
        for child in widget.children:
            yield from _leaves(child)
    else:
        yield widget


def _setting(widget: widgets.Widget) -> str | None:
    if isinstance(widget, widgets.Checkbox | widgets.ToggleButton):
        return f"{'☑' if widget.value else '☐'} {widget.description}"
    if isinstance(widget, widgets.ValueWidget) and widget.description and not isinstance(widget, widgets.HTML):
        return f"{widget.description}: {getattr(widget, 'label', widget.value)}"
    return None


def _bundles(widget: widgets.Widget) -> list[dict[str, Any]]:
    figure = widget.figure if isinstance(widget, Canvas) else widget
    if isinstance(figure, go.Figure | go.FigureWidget):
        return [{PLOTLY_MIME: json.loads(figure.to_json())}]
    if isinstance(widget, widgets.Output):
        return [each.get("data") or {"text/plain": each.get("text", "")} for each in widget.outputs]
    if isinstance(widget, widgets.HTML) and widget.value:
        return [{"text/html": widget.value}]
    return []
