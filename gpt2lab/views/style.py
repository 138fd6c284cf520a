"""The look that every figure shares: one Plotly template, one colour a name, plain titles, and numbers' spelling."""

import html
import zlib
from collections.abc import Iterable
from typing import Any

import plotly.graph_objects as go

_INK, _MUTED, _GRID = "#1f2933", "#5f6b78", "#e6e9ed"

# After Okabe and Ito's palette, whose colours stay apart for colour-blind readers.
_PALETTE = _BLUE, _RED, _GREEN, _AMBER, _PINK, _SKY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
_VIOLET, _TEAL, _BROWN, _SLATE = "#7b5cc4", "#1b6f6a", "#9c6b30", "#6b7785"
# Neighbours on a ladder never share a colour. Every ladder starts red.
_NAMES = {
    _RED: "recompute naive unfused baseline",
    _AMBER: "restrict block lerp flash_simt mma spliced int8",
    _SKY: "coalesced warp online split_k",
    _PINK: "tiled constant rasterized flash_hopper normed spread",
    _BLUE: "cached padded pipelined argmax",
    _GREEN: "graph swizzled vector online_unrolled flash batched split threshold fastest",
    _VIOLET: "megakernel register wgmma staged rejection int4",
    _TEAL: "cutlass",
    _BROWN: "wmma_tf32",
    _SLATE: "cublas float16",
}
_COLOURS = {name: shade for shade, names in _NAMES.items() for name in names.split()}

BLUE, RED, LIGHT, GREY, DARK = _BLUE, _RED, "#e9ecf0", "#c5ccd4", "#a3adb8"

_AXIS = {
    "automargin": True,
    "gridcolor": _GRID,
    "linecolor": _MUTED,
    "showline": True,
    "ticks": "outside",
    "title": {"standoff": 10, "font": {"size": 13}},
    "zeroline": False,
}

# Each figure is given the template. Plotly's default stays as it is, for the reader's own figures.
TEMPLATE = go.layout.Template(
    layout={
        "colorway": _PALETTE,
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": _INK},
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "bgcolor": "rgba(0, 0, 0, 0)"},
        "margin": {"l": 64, "r": 24, "t": 110, "b": 52},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "title": {
            "font": {"size": 16},
            "subtitle": {"font": {"size": 12, "color": _MUTED}},
            "x": 0.012,
            "y": 0.935,
            "yanchor": "top",
        },
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
)


def colour(name: str) -> str:
    """The same name has the same colour in every figure and every process."""
    return _COLOURS.get(name, _PALETTE[zlib.crc32(name.encode()) % len(_PALETTE)])


def nth_colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def plain(text: str) -> str:
    """`text`, spelled so that Plotly finds neither tags nor TeX in it."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _lines(text: str) -> str:
    return plain(text.strip()).replace("\n", "<br>")


def title(finding: str, origin: str) -> dict[str, Any]:
    """A figure's title: what it shows, and below that where its numbers come from."""
    return {"text": plain(finding), "subtitle": {"text": _lines(origin)}}


def empty_figure(*, x: str, y: str) -> go.Figure:
    """A figure with no data yet. `x` and `y` name the axes, with their units."""
    return go.Figure(layout={"template": TEMPLATE, "height": 400, "xaxis_title": _lines(x), "yaxis_title": plain(y)})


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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def origin(results: Iterable[Any]) -> str:
    """Such as "recorded, NVIDIA H100; stale: tiled", of results that have an `origin`, a `gpu` and `stale`."""
    results = list(results)
    by_gpu = {each.gpu: dict.fromkeys(one.origin for one in results if one.gpu == each.gpu) for each in results}
    places = [", ".join(filter(None, [" and ".join(origins), card])) for card, origins in by_gpu.items()]
    several_ops = len({getattr(each, "op", None) for each in results} - {None}) > 1
    stale = dict.fromkeys(
        f"{each.op}/{each.variant}" if several_ops else getattr(each, "variant", "a kernel")
        for each in results
        if getattr(each, "stale", False)
    )
    changed = ", ".join(stale) if len(stale) <= 2 else f"{len(stale)} kernels"
    return "; ".join(places) + (f"; stale: {changed} changed since" if stale else "")


def with_precision(name: str, precision: str) -> str:
    """Such as "flash (fp16)", for a bar that stands beside others of another precision."""
    return f"{name} ({precision.replace('float', 'fp')})"
