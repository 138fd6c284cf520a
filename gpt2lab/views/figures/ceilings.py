"""Kernels against their card's ceilings: each op's variants as a ladder, and any kernels on the roofline."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import ceilings_of
from gpt2lab.measure.instruments import roofline as place
from gpt2lab.measure.kernel.case import ShapeLike, case_for
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.recorded.evidence import rungs
from gpt2lab.measure.results import Benchmark, Ceilings, Roofline
from gpt2lab.measure.sources import RecordingLike, Source, source_for
from gpt2lab.ops.catalogue import OPS, op_named
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Variant
from gpt2lab.views import style
from gpt2lab.views.style import duration, figures, origin, times, with_precision

_GAP = 1.2  # between two ladders, in bars
_DASHES = "Dashes: the roofline, which arrays that stay in L2 can pass."

_SYMBOLS = "circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star", "pentagon", "hexagram"


def ladder(op: str | None = None, *, recording: RecordingLike = None) -> go.Figure:
    """How many times as fast as an op's first variant each later one is, at the op's first real shape.

    With no `op`, all the ladders, which takes a while on a GPU. A variant that the card cannot run is left out.
    """
    source = source_for(recording)
    ops = [op_named(op)] if op is not None else [each for each in OPS.values() if _is_ladder(each)]
    shown = source.recording is None and op is None
    ladders = [timed for each in with_progress(ops, "ladders", shown) if (timed := _time(source, each))]
    if not ladders:
        raise LabError(f"The recording has no time of {op or 'any op'}. Choose another, or run `gpt2lab record`.")

    figure = style.empty_figure(x="", y="Times the first rung (log scale)")
    places, names, start, highest = [], [], 0.0, 1.0
    for timed in ladders:
        x = [start + index for index in range(len(timed))]
        highest = max(highest, _draw_ladder(figure, source, timed, x, alone=op is not None))
        places += x
        mixed = len({each.precision for each in timed}) > 1
        names += [with_precision(each.variant, each.precision) if mixed else each.variant for each in timed]
        start = x[-1] + 1 + _GAP

    first, best = max(((timed[0], _best(timed)) for timed in ladders), key=lambda pair: _speedup(*pair))
    finding = f"{best.op}/{best.variant} is {times(_speedup(first, best))} as fast as {first.op}/{first.variant}"
    if first.precision != best.precision:
        finding += f", in {best.precision} against {first.precision}"
    shape = f"At {ops[0].describe(first.shape)}" if op else "At GPT-2's sizes"
    where = f"{shape}; {origin(each for timed in ladders for each in timed)}. {_DASHES}"
    edge = 0.8 if op else 1.4  # an op's name can be wider than its ladder
    figure.update_layout(
        title=style.title(finding if op else f"The longest climb: {finding}", where),
        height=440 if op else 560,
        margin={"t": 92},
        showlegend=False,
        xaxis={"tickvals": places, "ticktext": names, "tickangle": -35 if op else -60, "showgrid": False},
        xaxis_range=[-edge, places[-1] + edge],
        xaxis_tickfont_size=12 if op else 11,
        yaxis={
            "type": "log",
            "range": [-0.3, math.log10(highest) * (1.1 if op else 1.2) + 0.15],
            "dtick": "D2",
            "minorloglabels": "complete",
        },
    )
    return figure


def _is_ladder(op: Op) -> bool:
    """The samplers do different jobs."""
    return len(op.variants) > 1 and op.name != "sample"


def _time(source: Source, op: Op) -> list[Benchmark]:
    return [source.time(case) for case in rungs(op) if not source.why_not(case)]


def _speedup(first: Benchmark, other: Benchmark) -> float:
    return first.microseconds / other.microseconds


def _best(timed: list[Benchmark]) -> Benchmark:
    """A library is a yardstick, and no rung."""
    own = [each for each in timed if OPS[each.op].variant(each.variant).source]
    return min(own or timed, key=lambda each: each.microseconds)


def _draw_ladder(figure: go.Figure, source: Source, timed: list[Benchmark], x: list[float], *, alone: bool) -> float:
    """One op's bars and its ceiling. Returns the greatest height."""
    speedups = [_speedup(timed[0], each) for each in timed]
    labels = [
        f"{times(speedup)}<br>{duration(each.microseconds)}" for each, speedup in zip(timed, speedups, strict=True)
    ]
    ceiling = max(speedup / place(each, source.ceilings).share for each, speedup in zip(timed, speedups, strict=True))
    figure.add_bar(
        name=timed[0].op,
        x=x,
        y=speedups,
        width=0.82,
        marker_color=[style.colour(each.variant) for each in timed],
        text=labels if alone else None,
        textposition="outside",
        textfont_size=11,
        hovertext=[f"{each.variant}<br>{label}" for each, label in zip(timed, labels, strict=True)],
        hoverinfo="text+name",
    )
    line = {"color": "black", "width": 1, "dash": "dash"}
    figure.add_scatter(x=[x[0] - 0.4, x[-1] + 0.4], y=[ceiling] * 2, mode="lines", line=line, hoverinfo="skip")
    top = max(ceiling, *speedups)
    if not alone:
        text = f"<b>{timed[0].op.replace('_', '<br>')}</b><br>{times(_speedup(timed[0], _best(timed)))}"
        position = {"x": (x[0] + x[-1]) / 2, "y": math.log10(top), "yanchor": "bottom"}
        figure.add_annotation(text=text, **position, showarrow=False, font_size=11)
    return top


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
    source = source_for(recording)
    timed, apart = [], []
    for each in kernels:
        if isinstance(each, Benchmark):
            timed.append(each)
        elif source.recording is None and source.why_not(case_for(each, shape, precision)):
            apart.append(each.name)
        else:
            timed.append(source.time(case_for(each, shape, precision)))
    if not timed:
        raise LabError(f'This GPU cannot run {", ".join(apart)}. Pass recording="H100" to see them on that card.')
    card = timed[0].gpu
    ceilings = source.ceilings if source.ceilings.gpu == card else ceilings_of(card)
    points = [place(each, ceilings) for each in timed if each.gpu == card]
    apart += [each.variant for each in timed if each.gpu != card]

    figure = style.empty_figure(x="FLOPs for each byte that must move (log scale)", y="TFLOP/s (log scale)")
    intensities = [point.intensity for point in points if point.intensity] or [1]
    left, right = min(*intensities, 1) / 2, max(*intensities, 1000) * 4
    _draw_roofs(figure, ceilings, left, right)
    names, ops = _names(points), list(dict.fromkeys(point.op for point in points))
    for index, (point, name) in enumerate(zip(points, names, strict=True)):
        symbol = _SYMBOLS[(ops.index(point.op) if len(ops) > 1 else index) % len(_SYMBOLS)]
        figure.add_scatter(
            x=[point.intensity],
            y=[point.teraflops],
            name=style.plain(f"{name}: {_percent(point)}"),
            mode="markers+text" if len(ops) == len(points) else "markers",
            text=[point.op],
            textposition="top center" if index % 2 == 0 else "bottom center",
            marker={"color": style.colour(point.variant), "symbol": symbol, "size": 12},
            marker_line={"color": "white", "width": 1},
        )
    left_out = f" Not run on this card, so left out: {', '.join(apart)}." if apart else ""
    cached = " Arrays that stay in L2 can pass the memory roof." if any(each.share > 1 for each in points) else ""
    figure.update_layout(
        title=style.title(_finding(points, names), f"{origin(points)}.{cached}{left_out}"),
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
    look = {"showarrow": False, "xanchor": "right", "yanchor": "bottom", "font": {"size": 12}}
    for precision, peak in ceilings.teraflops.items():
        x, y = [left, peak / slope, right], [left * slope, peak, peak]
        figure.add_scatter(x=x, y=y, mode="lines", line={"color": "#1f2933", "width": 1.5}, showlegend=False, name="")
        text = f"{precision} cuBLAS: {figures(peak)} TFLOP/s"
        figure.add_annotation(text=text, x=math.log10(0.98 * right), y=math.log10(peak), **look)
    text = f"copy: {ceilings.gigabytes_per_second:,.0f} GB/s"
    figure.add_annotation(text=text, x=math.log10(8), y=math.log10(8 * slope), **look)


def _names(points: Sequence[Roofline]) -> list[str]:
    """With the precision if the points have several, and the shape if one variant stands at several."""
    names = []
    for point in points:
        twins = [each for each in points if (each.op, each.variant) == (point.op, point.variant)]
        name = f"{point.op}/{point.variant}"
        if any(each.precision != point.precision for each in points):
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
