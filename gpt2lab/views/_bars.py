"""Panels of horizontal bars, laid out in pixels, and the spelling of the figures on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from gpt2lab.views import _theme

_BAR, _ABOVE, _BELOW, _TITLE = 26, 50, 54, 76  # pixels: a bar, a panel's heading, its axis, the figure's title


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


def figures(value: float) -> str:
    """Three significant figures, and never an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2] or 0)
    return f"{value:,.{max(2 - exponent, 0)}f}"


def duration(microseconds: float) -> str:
    size, unit = time_unit(microseconds)
    return f"{figures(microseconds / size)} {unit}"


def time_unit(microseconds: float) -> tuple[float, str]:
    return (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "µs")


def amount(count: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if count >= 10 * size or count >= size >= 1e6:
            return f"{figures(count / size)} {suffix}"
    return f"{count:,.0f}"


def times(ratio: float) -> str:
    digits = f"{ratio:.2f}" if 0.1 <= ratio < 1 else figures(ratio)
    return f"{digits}\N{MULTIPLICATION SIGN}"


def panels(finding: str, subtitle: str, grid: Sequence[Panel]) -> go.Figure:
    """Two panels a row."""
    rows = [grid[first : first + 2] for first in range(0, len(grid), 2)]
    heights = [_BAR * max(2, *(len(panel.bars) for panel in row)) for row in rows]
    inside = sum(heights) + len(rows) * (_ABOVE + _BELOW) - _BELOW
    labels = 24 + 7 * max((len(bar.name) for panel in grid for bar in panel.bars), default=0)
    layout = {
        "template": _theme.TEMPLATE,
        "height": _TITLE + inside + _BELOW,
        "margin": {"l": labels, "r": 16, "t": _TITLE, "b": _BELOW},
        "title": {**_theme.title(finding, subtitle), "y": 1, "pad": {"t": 22}},
        "showlegend": False,
    }
    gap = min(0.3, (labels + 24) / 900)
    columns = (0.0, 0.5 - gap / 2), (0.5 + gap / 2, 1.0)
    traces, notes, top = [], [], inside
    for row, (pair, height) in enumerate(zip(rows, heights, strict=True)):
        top -= _ABOVE
        for column, panel in enumerate(pair):
            number = 2 * row + column + 1
            x, y = (f"{axis}{number if number > 1 else ''}" for axis in "xy")
            longest = max((max(bar.value or 0, bar.floor or 0) for bar in panel.bars), default=0) or 1
            layout[f"xaxis{number}"] = {
                "anchor": y,
                "domain": columns[column],
                "range": [0, 1.55 * longest],
                "exponentformat": "SI",
                "title": {"text": _theme.plain(panel.axis), "font": {"size": 12}, "standoff": 6},
                "automargin": False,
            }
            layout[f"yaxis{number}"] = {
                "anchor": x,
                "domain": [max(0, (top - height) / inside), top / inside],
                "range": [len(panel.bars) - 0.5, -0.5],
                "tickvals": list(range(len(panel.bars))),
                "ticktext": [_theme.plain(bar.name) for bar in panel.bars],
                "showgrid": False,
                "automargin": False,
            }
            traces += _traces(panel, x, y)
            notes.append(_heading(panel, columns[column][0], top / inside, labels))
        top -= height + _BELOW
    return go.Figure(traces, {**layout, "annotations": notes})


def _heading(panel: Panel, x: float, y: float, labels: int) -> dict[str, object]:
    origin = f'<span style="font-size:11px;color:#5f6b78">{_theme.plain(panel.origin)}</span>'
    text = f"<b>{_theme.plain(panel.heading)}</b><br>{origin}"
    place = {"xref": "paper", "yref": "paper", "x": x, "y": y, "xanchor": "left", "yanchor": "bottom"}
    return {"text": text, **place, "xshift": 12 - labels, "yshift": 2, "align": "left", "showarrow": False}


def _traces(panel: Panel, x: str, y: str) -> list[dict[str, object]]:
    """The bars, the floors, and then the labels, which stand clear of both."""
    bars = panel.bars
    shared = {"y": list(range(len(bars))), "xaxis": x, "yaxis": y}
    return [
        {
            **shared,
            "type": "bar",
            "name": _theme.plain(panel.axis),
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
            "x": [max(bar.value or 0, bar.floor or 0) for bar in bars],
            "text": ["\N{NO-BREAK SPACE}" + _theme.plain(bar.text) for bar in bars],
            "textposition": "middle right",
            "textfont": {"size": 12},
            "cliponaxis": False,
            "hoverinfo": "skip",
        },
    ]
