"""How views reach the page, live and as still pictures.

A view returns a Plotly figure, an `Html`, or a `Live` box of widgets that draws its figures on a `Canvas`. It need do
nothing more for its still picture: after each cell, `make notebooks` asks for the `parts` of each widget on show, and
renders the figures itself. So a kernel needs neither kaleido nor a browser.
"""

import html
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
from IPython.display import display

PLOTLY_MIME = "application/vnd.plotly.v1+json"
_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
_RUN_AGAIN = "These controls need a running kernel. Run this cell to see them and their figure."
# JupyterLab draws a widget whose kernel has gone as an output with an error for its text, and no element in it.
# The first rule gives menus the browser's arrow, since that of ipywidgets is black in the dark theme too.
_STAND_IN = f"""<style>
.gpt2lab-live .widget-dropdown > select {{ appearance: auto; background-image: none; padding-right: 0 }}
.jp-OutputArea-child:has(.gpt2lab-live) + .jp-OutputArea-child:has(.gpt2lab-stand-in),
.jp-OutputArea-child:has(+ .jp-OutputArea-child .gpt2lab-stand-in) > .jupyter-widgets:not(:has(*)),
body:not(:has(.jp-OutputArea-child)):has(.gpt2lab-live) .gpt2lab-stand-in {{ display: none }}
</style><p class="gpt2lab-stand-in">{_RUN_AGAIN}</p>"""


@dataclass(frozen=True, repr=False)
class Html:
    """Markup for a notebook, and the same as text for a terminal. Styles must be inline: a stored page loses others."""

    markup: str
    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.markup


class Live(widgets.VBox):
    """The outermost box of a widget. Words follow it on the page, and show only once its kernel has gone."""

    def __init__(self, children: Sequence[widgets.Widget] = (), **options: Any) -> None:
        super().__init__(children=children, **options)
        self.add_class("gpt2lab-live")

    def _ipython_display_(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({_WIDGET_MIME: view, "text/plain": _RUN_AGAIN}, raw=True)
        display({"text/html": _STAND_IN, "text/plain": ""}, metadata={"gpt2lab_stand_in": True}, raw=True)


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


def toggles(description: str, options: Sequence[Any], **others: Any) -> widgets.ToggleButtons:
    """Buttons of which one is down, with their label beside them, as a slider has it."""
    buttons = widgets.ToggleButtons(description=description, options=options, **others)
    buttons.style.button_width = "96px"
    buttons.layout.margin = "2px"
    return buttons.add_class("widget-inline-hbox")


def parts(model_id: str) -> str:
    """What a widget shows now, as a JSON list of MIME bundles: its controls in words, then its figures and text."""
    shown = list(_leaves(widgets.widget_serialization["from_json"](f"IPY_MODEL_{model_id}", None)))
    settings = " · ".join(filter(None, map(_setting, shown)))
    caption = f"A still picture: run the cell for the live controls. {settings}"
    bundles = [{"text/html": f'<small style="color:#5f6b78">{html.escape(caption)}</small>', "text/plain": caption}]
    return json.dumps(bundles + [bundle for widget in shown for bundle in _bundles(widget)])


def _leaves(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    if widget.layout.display == "none":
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
    if isinstance(widget, Canvas) and widget.figure is not None:
        return [{PLOTLY_MIME: json.loads(widget.figure.to_json())}]
    if isinstance(widget, widgets.Output):
        return [each.get("data") or {"text/plain": each.get("text", "")} for each in widget.outputs]
    if isinstance(widget, widgets.HTML) and widget.value:
        return [{"text/html": widget.value}]
    return []
