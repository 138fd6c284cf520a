"""Figures made of several panels: of horizontal bars, or of heat maps of the emulator's accesses."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import changed_settings
from gpt2lab.measure.model_results import ModelTime, PhaseTime
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.variant import Variant
from gpt2lab.views import style
from gpt2lab.views.style import duration, origin, time_unit, times

_BAR, _ABOVE, _BELOW, _TITLE = 26, 34, 54, 76  # pixels: a bar, a panel's heading, its axis, the figure's title
_LINE, _ORIGIN_WIDTH = 16, 64  # a line of a panel's origin: its pixels, and the characters that fit
_NARROWEST = 810  # pixels: JupyterLab's outputs in a window of 1280
_SLIVER = 40  # times as short as the longest bar

_TOP, _BOTTOM = 116, 56  # pixels above and below the panels of a heat map


@dataclass(frozen=True)
class Bar:
    name: str
    value: float | None  # None leaves the row to `text`
    text: str
    colour: str
    floor: float | None = None


@dataclass(frozen=True)
class Panel:
    heading: str
    origin: str
    axis: str
    bars: Sequence[Bar]

    @property
    def origin_lines(self) -> list[str]:
        return textwrap.wrap(self.origin, _ORIGIN_WIDTH)

    @property
    def scale(self) -> dict[str, Any]:
        """Its x axis, with room for the bars' texts. It is logarithmic where the shortest bar would be a sliver."""
        values = [bar.value for bar in self.bars if bar.value]
        marks = [*values, *(bar.floor for bar in self.bars if bar.floor)]
        if not values:
            return {"range": [0, 1], "visible": False}
        if max(values) < _SLIVER * min(values):
            return {"range": [0, 1.75 * max(marks)], "title": {"text": style.plain(self.axis)}}
        low, high = math.log10(min(marks)) - 0.5, math.log10(max(marks))
        title = {"text": style.plain(f"{self.axis}, log scale")}
        decades = 1.75 * (high - low)
        return {"type": "log", "range": [low, low + decades], "dtick": math.ceil(decades / 5), "title": title}


def panels(finding: str, subtitle: str, grid: Sequence[Panel]) -> go.Figure:
    """Two panels a row."""
    rows = [grid[first : first + 2] for first in range(0, len(grid), 2)]
    heights = [_BAR * max(2, *(len(panel.bars) for panel in row)) for row in rows]
    above = _ABOVE + _LINE * max(len(panel.origin_lines) for panel in grid)
    inside = sum(heights) + len(rows) * (above + _BELOW) - _BELOW
    labels = 24 + 7 * max((len(bar.name) for panel in grid for bar in panel.bars), default=0)
    layout = {
        "template": style.TEMPLATE,
        "height": _TITLE + inside + _BELOW,
        "margin": {"l": labels, "r": 16, "t": _TITLE, "b": _BELOW},
        "title": {**style.title(finding, subtitle), "y": 1, "pad": {"t": 22}},
        "showlegend": False,
    }
    gap = min(0.32, (labels + 12) / (_NARROWEST - labels))
    columns = (0.0, 0.5 - gap / 2), (0.5 + gap / 2, 1.0)
    traces, notes, top = [], [], inside
    for row, (pair, height) in enumerate(zip(rows, heights, strict=True)):
        top -= above
        for column, panel in enumerate(pair):
            number = 2 * row + column + 1
            x, y = (f"{axis}{number if number > 1 else ''}" for axis in "xy")
            layout[f"xaxis{number}"] = {
                **panel.scale,
                "anchor": y,
                "domain": columns[column],
                "exponentformat": "SI",
                "minexponent": 4,
                "title_font_size": 12,
                "title_standoff": 6,
                "automargin": False,
            }
            layout[f"yaxis{number}"] = {
                "anchor": x,
                "domain": [max(0, (top - height) / inside), top / inside],
                "range": [len(panel.bars) - 0.5, -0.5],
                "tickvals": list(range(len(panel.bars))),
                "ticktext": [style.plain(bar.name) for bar in panel.bars],
                "showgrid": False,
                "automargin": False,
            }
            traces += _traces(panel, x, y)
            notes.append(_heading(panel, columns[column][0], top / inside, labels))
        top -= height + _BELOW
    return go.Figure(traces, {**layout, "annotations": notes})


def _heading(panel: Panel, x: float, y: float, labels: int) -> dict[str, object]:
    lines = "<br>".join(map(style.plain, panel.origin_lines))
    origin = f'<span style="font-size:11px;color:#5f6b78">{lines}</span>'
    text = f"<b>{style.plain(panel.heading)}</b><br>{origin}"
    place = {"xref": "paper", "yref": "paper", "x": x, "y": y, "xanchor": "left", "yanchor": "bottom"}
    return {"text": text, **place, "xshift": 12 - labels, "yshift": 2, "align": "left", "showarrow": False}


def _traces(panel: Panel, x: str, y: str) -> list[dict[str, object]]:
    """The bars, the floors, and then the labels, which stand clear of both."""
    bars = panel.bars
    shared = {"y": list(range(len(bars))), "xaxis": x, "yaxis": y}
    scale = panel.scale
    start = 10 ** scale["range"][0] if "type" in scale else 0
    return [
        {
            **shared,
            "type": "bar",
            "name": style.plain(panel.axis),
            "orientation": "h",
            "x": [bar.value for bar in bars],
            "marker": {"color": [bar.colour for bar in bars]},
            "hovertemplate": "%{x:,.4~r}",
        },
        {
            **shared,
            "type": "scatter",
            "name": "floor",
            "mode": "markers",
            "x": [bar.floor for bar in bars],
            "marker": {"symbol": "line-ns", "size": 17, "line": {"width": 2, "color": "black"}},
            "hovertemplate": "%{x:,.4~r}",
        },
        {
            **shared,
            "type": "scatter",
            "mode": "text",
            "x": [max(bar.value or start, bar.floor or start) for bar in bars],
            "text": ["\N{NO-BREAK SPACE}" + style.plain(bar.text) for bar in bars],
            "textposition": "middle right",
            "textfont": {"size": 12},
            "cliponaxis": False,
            "hoverinfo": "skip",
        },
    ]


def times_panel(
    heading: str, where: str, timed: Sequence[tuple[str, str, float | None]], floors: Sequence[float | None] = ()
) -> Panel:
    """A bar for each name, colour and microseconds. Each says how many times as fast as the first it is."""
    known = [time for *_, time in timed if time]
    size, unit = time_unit(max(known, default=1))
    bars = [
        Bar(name, time / size, f"{duration(time)}, {times(known[0] / time)}", colour, floor and floor / size)
        if time
        else Bar(name, None, "no time", colour)
        for (name, colour, time), floor in zip(timed, floors or [None] * len(timed), strict=True)
    ]
    return Panel(heading, where or "no times", f"Time ({unit})", bars)


def model_panels(models: Sequence[tuple[str, str, ModelTime | None]], decoder: str = "") -> list[Panel]:
    """Prefill and decode of models, each with a name and a colour. Among measured times, a modelled one is marked."""

    def panel(heading: str, phases: Sequence[PhaseTime | None]) -> Panel:
        known = [phase for phase in phases if phase and phase.microseconds]
        timed = [
            (*model[:2], phase.microseconds if phase else None) for model, phase in zip(models, phases, strict=True)
        ]
        plain = times_panel(f"Whole model: {heading}", origin(known), timed)
        if len({phase.origin for phase in known}) < 2:
            return plain
        bars = [
            replace(bar, text=f"\N{ALMOST EQUAL TO} {bar.text}")
            if phase in known and phase and phase.origin == "modelled"
            else bar
            for bar, phase in zip(plain.bars, phases, strict=True)
        ]
        return replace(plain, origin=plain.origin.replace("modelled", "modelled (\N{ALMOST EQUAL TO})"), bars=bars)

    sizes = next((f" of {time.batch} x {time.tokens} tokens" for *_, time in models if time), "")
    return [
        panel(f"prefill{sizes}", [time.prefill if time else None for *_, time in models]),
        panel(f"decode of one token{decoder}", [time.decode if time else None for *_, time in models]),
    ]


def frame(finding: str, origin: str, pixels: int) -> go.Figure:
    """A titled figure whose panels have `pixels` of height among them."""
    height = _TOP + pixels + _BOTTOM
    title = style.title(finding, origin) | {"y": 1 - 26 / height}
    margin = {"t": _TOP, "b": _BOTTOM, "l": 84}
    return go.Figure(layout={"template": style.TEMPLATE, "height": height, "title": title, "margin": margin})


def add_panel(figure: go.Figure, label: str, cells: go.Heatmap, x: dict[str, Any], y: dict[str, Any]) -> None:
    """`x` and `y` describe the panel's axes, with their domains. Row 0 is at the top, as in a matrix."""
    number = str(len(figure.data) + 1) if figure.data else ""
    figure.add_trace(cells.update(xaxis=f"x{number}", yaxis=f"y{number}", showscale=False, hoverongaps=False))
    common = {"showgrid": False, "mirror": True, "automargin": False, "tickfont": {"size": 11}}
    figure.layout[f"xaxis{number}"] = common | {"anchor": f"y{number}"} | x
    figure.layout[f"yaxis{number}"] = common | {"anchor": f"x{number}", "autorange": "reversed"} | y
    place = {"xref": f"x{number} domain", "yref": f"y{number} domain", "x": 0, "y": 1}
    figure.add_annotation(text=style.plain(label), showarrow=False, xanchor="left", yanchor="bottom", **place)


def flat(*colours: str) -> dict[str, Any]:
    """A heat map's keywords that paint the value i in the i-th colour."""
    scale = [((index + end) / len(colours), colour) for index, colour in enumerate(colours) for end in (0, 1)]
    return {"colorscale": scale, "zmin": -0.5, "zmax": len(colours) - 0.5}


def names(variants: Sequence[Variant]) -> list[str]:
    """Each variant's name, with the parameters that any of those of that name has changed."""
    if not variants:
        raise LabError('Pass one or more variants, such as gpt2lab.variant("matmul", "tiled").')
    for variant in variants:
        op_of(variant)
    labels = []
    for variant in variants:
        changed = {key for other in variants if other.name == variant.name for key in changed_settings(other)}
        settings = [f"{key}={value}" for key, value in variant.settings.items() if key in changed]
        labels.append(" ".join([variant.name, *settings]))
    return labels


def widest(variant: Variant, precision: str | None) -> str:
    """By default float32 if the variant has it, because then an element is exactly one bank's word."""
    default = "float32" if "float32" in variant.precisions else "float16"
    return default if precision is None else precision
