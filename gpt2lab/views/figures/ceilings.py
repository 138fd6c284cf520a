"""Kernels against their card's ceilings: each op's variants as a ladder, and any kernels on the roofline."""

import itertools
import math
from collections.abc import Sequence

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import ceilings_of
from gpt2lab.measure.instruments import roofline as on_roofline
from gpt2lab.measure.kernel.case import ShapeLike, case_for
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.recorded.evidence import rungs
from gpt2lab.measure.results import Benchmark, Ceilings, Estimate, Roofline
from gpt2lab.measure.sources import EstimatedSource, RecordedSource, RecordingLike, source_for
from gpt2lab.ops.catalogue import OPS, op_named
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Variant
from gpt2lab.views import style
from gpt2lab.views.alike import AnySource, Time
from gpt2lab.views.style import duration, figures, origin, times, with_precision

_ALIKE = 1.02
_TICKS = 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000, 10_000
_DASHES = "Dashes: the roofline, which arrays that stay in L2 can pass."

_SYMBOLS = (
    *("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star", "pentagon", "hexagram"),
    *("hourglass", "bowtie", "triangle-left", "triangle-right"),
)


def ladder(op: str | None = None, *, recording: RecordingLike = None, gpu: str | None = None) -> go.Figure:
    """How many times as fast as an op's first variant each later one is, at the op's first real shape.

    With no `op`, all the ladders, which takes a while on a GPU. A variant that the card cannot run is left out.
    With `gpu`, such as "T4", the times are estimates for that card.
    """
    if gpu is not None and recording is not None:
        raise LabError("A recording has measured times, and gpu= asks for estimates. Pass one of them.")
    source = source_for(recording) if gpu is None else EstimatedSource(gpu)
    ops = [op_named(op)] if op is not None else [each for each in OPS.values() if _is_ladder(each)]
    shown = not isinstance(source, RecordedSource) and op is None
    ladders = [timed for each in with_progress(ops, "ladders", shown) if (timed := _time(source, each))]
    if not ladders:
        raise LabError(f"The recording has no time of {op or 'any op'}. Choose another, or run `gpt2lab record`.")

    first, best = max(((timed[0], _best(timed)) for timed in ladders), key=lambda pair: _speedup(*pair))
    finding = f"{best.op}/{best.variant} is {times(_speedup(first, best))} as fast as {first.op}/{first.variant}"
    if _speedup(first, best) < _ALIKE:
        finding = f"At this shape, no later rung is over {_ALIKE - 1:.0%} faster than {first.op}/{first.variant}"
    elif first.precision != best.precision:
        finding += f", in {best.precision} against {first.precision}"
    finding = f"Estimated: {finding}" if gpu else finding
    shape = f"At {ops[0].describe(first.shape)}" if op else "At GPT-2's sizes"
    remark = first.error.replace(". ", ".\n") if isinstance(first, Estimate) else _DASHES
    title = style.title(finding, f"{shape}; {origin(each for timed in ladders for each in timed)}.\n{remark}")
    top = 100 + 16 * remark.count("\n")

    ends = list(itertools.accumulate(len(timed) + 1 for timed in ladders))  # a ladder has a row for its heading
    split = min(range(len(ends)), key=lambda index: abs(2 * ends[index] - ends[-1])) + 1
    columns = [column for column in (ladders[:split], ladders[split:]) if column]
    rows = max(ends[split - 1], ends[-1] - ends[split - 1])
    figure = make_subplots(cols=len(columns), horizontal_spacing=0.3)
    for number, column in enumerate(columns, 1):
        _draw_ladders(figure, source, column, number, rows, with_times=op is not None)
    return figure.update_layout(
        template=style.TEMPLATE,
        title={**title, "y": 1, "pad": {"t": 22}},
        height=top + 56 + (24 if op else 17) * rows,
        margin={"t": top, "r": 140 if op else 70},
        showlegend=False,
    )


def _is_ladder(op: Op) -> bool:
    """The samplers do different jobs."""
    return len(op.variants) > 1 and op.name != "sample"


def _time(source: AnySource, op: Op) -> list[Time]:
    return [source.time(case) for case in rungs(op) if not source.why_not(case)]


def _speedup(first: Time, other: Time) -> float:
    return first.microseconds / other.microseconds


def _best(timed: list[Time]) -> Time:
    """A library is a yardstick, and no rung."""
    own = [each for each in timed if OPS[each.op].variant(each.variant).source]
    return min(own or timed, key=lambda each: each.microseconds)


def _ceiling(source: AnySource, timed: list[Time]) -> float | None:
    """In times the first rung's speed. A card's ceilings are measured, so an estimate has none."""
    if isinstance(source, EstimatedSource):
        return None
    measured = [each for each in timed if isinstance(each, Benchmark)]
    return max(_speedup(timed[0], each) / on_roofline(each, source.ceilings).share for each in measured)


def _draw_ladders(
    figure: go.Figure, source: AnySource, ladders: list[list[Time]], column: int, rows: int, *, with_times: bool
) -> None:
    """One below the other, each with its ceiling. The figures stand beside the plot, where no line can cross them."""
    names, lengths, place = [], [], {"row": 1, "col": column}
    for timed in ladders:
        names.append(f"<b>{timed[0].op}</b>")
        y = [len(names) + index for index in range(len(timed))]
        mixed = len({each.precision for each in timed}) > 1
        names += [with_precision(each.variant, each.precision) if mixed else each.variant for each in timed]
        speedups = [_speedup(timed[0], each) for each in timed]
        ceiling = _ceiling(source, timed)
        lengths += [*speedups, ceiling or 1]
        labels = [f"{times(_speedup(timed[0], each))}, {duration(each.microseconds)}" for each in timed]
        colours = [style.colour(each.variant) for each in timed]
        bars = {"x": speedups, "y": y, "width": 0.8, "marker_color": colours, "hovertext": labels, "hoverinfo": "text"}
        figure.add_bar(name=timed[0].op, orientation="h", **bars, **place)
        line = {"color": "black", "width": 1, "dash": "4px,3px"}
        figure.add_scatter(x=[ceiling] * 2, y=[y[0] - 0.5, y[-1] + 0.5], mode="lines", line=line, name="", **place)
        axis = "" if column == 1 else column
        beside = {"xref": f"x{axis} domain", "yref": f"y{axis}", "x": 1, "xanchor": "left", "showarrow": False}
        for row, label, speedup in zip(y, labels, speedups, strict=True):
            figure.add_annotation(text=label if with_times else times(speedup), y=row, font_size=12, **beside)
    ticks = [tick for tick in _TICKS if max(lengths) < 50 or math.log10(tick).is_integer()]
    figure.update_xaxes(
        type="log",
        range=[math.log10(min(lengths)) - 0.3, math.log10(max(lengths)) + 0.1],
        tickvals=ticks,
        ticktext=[f"{tick:,}" for tick in ticks],
        title_text="Times as fast as the first rung (log scale)",
        **place,
    )
    labelled = {"tickvals": list(range(len(names))), "ticktext": names, "tickfont_size": 12, "ticks": ""}
    figure.update_yaxes(range=[rows - 0.4, -0.5], showgrid=False, **labelled, **place)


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
    points = [on_roofline(each, ceilings) for each in timed if each.gpu == card]
    apart += [each.variant for each in timed if each.gpu != card]

    figure = style.empty_figure(x="FLOPs for each byte that must move (log scale)", y="TFLOP/s (log scale)")
    intensities = [point.intensity for point in points if point.intensity] or [1]
    left, right = min(*intensities, 1) / 2, max(*intensities, 1000) * 4
    _draw_roofs(figure, ceilings, left, right)
    names, ops = _names(points), list(dict.fromkeys(point.op for point in points))
    for index, (point, name) in enumerate(zip(points, names, strict=True)):
        symbol = _SYMBOLS[(ops.index(point.op) if len(ops) > 1 else index) % len(_SYMBOLS)]
        colour = style.nth_colour(index) if len(ops) == len(points) > 1 else style.colour(point.variant)
        figure.add_scatter(
            x=[point.intensity],
            y=[point.teraflops],
            name=style.plain(f"{name}: {_percent(point)}"),
            mode="markers",
            marker={"color": colour, "symbol": f"{symbol}-open", "size": 11, "line_width": 2},  # so that none is hidden
        )
    left_out = f" Not run on this card, so left out: {', '.join(apart)}." if apart else ""
    cached = " Arrays that stay in L2 can pass the memory roof." if any(each.share > 1 for each in points) else ""
    figure.update_layout(
        title=style.title(_finding(points, names), f"{origin(points)}.\n{(cached + left_out).strip()}"),
        title_y=1,
        title_pad_t=22,
        height=max(460, 250 + 20 * len(points)),
        margin={"t": 100},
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
    """The legend names the roofs, as it does the kernels: words in the plot would lie across one or the other."""
    slope = ceilings.gigabytes_per_second / 1e3
    look = {"mode": "lines", "legendrank": 2000, "line_color": "#1f2933", "line_width": 1.5}
    corner = max(ceilings.teraflops.values()) / slope
    name = f"a copy: {ceilings.gigabytes_per_second:,.0f} GB/s"
    figure.add_scatter(x=[left, corner], y=[left * slope, corner * slope], name=name, **look)
    for (precision, peak), dash in zip(ceilings.teraflops.items(), itertools.cycle(["dash", "dot"])):
        name = f"{precision} cuBLAS: {figures(peak)} TFLOP/s"
        figure.add_scatter(x=[peak / slope, right], y=[peak, peak], name=name, line_dash=dash, **look)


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
