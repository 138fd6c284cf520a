"""Kernels under their card's roof."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._benchmark import Benchmark
from gpt2lab.measure._ceilings import Ceilings
from gpt2lab.measure._problem import ShapeLike
from gpt2lab.measure._roofline import Roofline, ceilings_of
from gpt2lab.measure._roofline import roofline as place
from gpt2lab.measure._trial import trial_for
from gpt2lab.ops._catalogue import op_named
from gpt2lab.ops._variant import Variant
from gpt2lab.views import _theme
from gpt2lab.views._bars import figures
from gpt2lab.views._bench import RecordingLike, bench_for, origin

_SYMBOLS = "circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star", "pentagon", "hexagram"


def roofline(
    kernels: Sequence[Variant | Benchmark],
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    recording: RecordingLike = None,
) -> go.Figure:
    """Each kernel's rate against its FLOPs a byte, under the measured ceilings.

    A kernel is a result of `gpt2lab.benchmark`, or a variant to time at `shape` in `precision`. The roof is that of the
    first kernel's GPU. A kernel that was timed on another, or that this one cannot run, is named and left out.
    """
    if not isinstance(kernels, Sequence) or not kernels or not all(isinstance(k, Variant | Benchmark) for k in kernels):
        raise LabError(f"roofline takes a list of variants, or of results of gpt2lab.benchmark, not {kernels!r}.")
    bench = bench_for(recording)
    apart = [each.name for each in kernels if isinstance(each, Variant) and bench.why_not(each)]
    timed = [
        each if isinstance(each, Benchmark) else bench.time(trial_for(each, shape, precision))
        for each in kernels
        if isinstance(each, Benchmark) or not bench.why_not(each)
    ]
    if not timed:
        raise LabError(f'This GPU cannot run {", ".join(apart)}. Pass recording="H100" to see them on that card.')
    card = timed[0].gpu
    ceilings = bench.ceilings if bench.ceilings.gpu == card else ceilings_of(card)
    points = [place(each, ceilings) for each in timed if each.gpu == card]
    apart += [each.variant for each in timed if each.gpu != card]

    figure = _theme.empty_figure(x="FLOPs for each byte that must move (log scale)", y="TFLOP/s (log scale)")
    intensities = [point.intensity for point in points if point.intensity] or [1]
    left, right = min(*intensities, 1) / 2, max(*intensities, 1000) * 4
    _draw_roofs(figure, ceilings, left, right)
    names, ops = _names(points), list(dict.fromkeys(point.op for point in points))
    for index, (point, name) in enumerate(zip(points, names, strict=True)):
        symbol = _SYMBOLS[(ops.index(point.op) if len(ops) > 1 else index) % len(_SYMBOLS)]
        figure.add_scatter(
            x=[point.intensity],
            y=[point.teraflops],
            name=_theme.plain(f"{name}: {_percent(point)}"),
            mode="markers+text" if len(ops) == len(points) else "markers",
            text=[point.op],
            textposition="top center" if index % 2 == 0 else "bottom center",
            marker={"color": _theme.colour(point.variant), "symbol": symbol, "size": 12},
            marker_line={"color": "white", "width": 1},
        )
    left_out = f" Not run on this card, so left out: {', '.join(apart)}." if apart else ""
    cached = " Arrays that stay in L2 can pass the memory roof." if any(each.share > 1 for each in points) else ""
    figure.update_layout(
        title=_theme.title(_finding(points, names), f"{origin(points)}.{cached}{left_out}"),
        height=460,
        margin={"t": 92},
        legend={
            "orientation": "v",
            "x": 1.01,
            "y": 1,
            "yanchor": "top",
            "title": {"text": "Share of its roof", "font": {"size": 13}},
        },
        showlegend=True,
        xaxis={"type": "log", "dtick": 1, "range": [math.log10(left), math.log10(right)]},
        yaxis={"type": "log", "dtick": 1},
    )
    return figure


def _draw_roofs(figure: go.Figure, ceilings: Ceilings, left: float, right: float) -> None:
    slope = ceilings.gigabytes_per_second / 1e3
    style = {"showarrow": False, "xanchor": "right", "yanchor": "bottom", "font": {"size": 12}}
    for precision, peak in ceilings.teraflops.items():
        x, y = [left, peak / slope, right], [left * slope, peak, peak]
        figure.add_scatter(x=x, y=y, mode="lines", line={"color": "#1f2933", "width": 1.5}, showlegend=False, name="")
        text = f"{precision} cuBLAS: {figures(peak)} TFLOP/s"
        figure.add_annotation(text=text, x=math.log10(0.98 * right), y=math.log10(peak), **style)
    text = f"copy: {ceilings.gigabytes_per_second:,.0f} GB/s"
    figure.add_annotation(text=text, x=math.log10(8), y=math.log10(8 * slope), **style)


def _names(points: Sequence[Roofline]) -> list[str]:
    """With the precision or the shape where those tell two points of one variant apart."""
    names = []
    for point in points:
        twins = [each for each in points if (each.op, each.variant) == (point.op, point.variant)]
        name = f"{point.op}/{point.variant}"
        if any(each.precision != point.precision for each in twins):
            name += f", {point.precision}"
        if any(each.shape != point.shape for each in twins):
            name += f", {op_named(point.op).describe(point.shape)}"
        names.append(name)
    return names


def _percent(point: Roofline) -> str:
    return f"{point.share:.0%}" if point.share >= 0.095 else f"{point.share:.1%}"


def _finding(points: Sequence[Roofline], names: Sequence[str]) -> str:
    ranked = sorted(zip(points, names, strict=True), key=lambda pair: pair[0].share)
    (worst, worst_name), (best, best_name) = ranked[0], ranked[-1]
    finding = f"{best_name} reaches {_percent(best)} of the {best.bound} roof"
    return finding if best is worst else f"{finding}; {worst_name}, {_percent(worst)} of its own"
