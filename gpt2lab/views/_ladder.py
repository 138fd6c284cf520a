"""Every rung of an op's ladder, or of all the ladders, in one picture."""

import math

import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._benchmark import Benchmark
from gpt2lab.measure._evidence import rungs
from gpt2lab.measure._progress import with_progress
from gpt2lab.measure._roofline import roofline
from gpt2lab.ops._catalogue import OPS, op_named
from gpt2lab.ops._op import Op
from gpt2lab.views import _theme
from gpt2lab.views._bars import duration, times
from gpt2lab.views._bench import Bench, RecordingLike, bench_for, origin

_GAP = 1.2  # between two ladders, in bars
_DASHES = "Dashes: the roofline, which arrays that stay in L2 can pass."


def ladder(op: str | None = None, *, recording: RecordingLike = None) -> go.Figure:
    """How many times as fast as an op's first variant each later one is, at the op's first real shape.

    With no `op`, all the ladders, which takes a while on a GPU. A variant that the card cannot run is left out.
    """
    bench = bench_for(recording)
    ops = [op_named(op)] if op is not None else [each for each in OPS.values() if _is_ladder(each)]
    shown = bench.recording is None and op is None
    ladders = [timed for each in with_progress(ops, "ladders", shown) if (timed := _time(bench, each))]
    if not ladders:
        raise LabError(f"The recording has no time of {op or 'any op'}. Choose another, or run `gpt2lab record`.")

    figure = _theme.empty_figure(x="", y="Times the first rung (log scale)")
    places, names, start, highest = [], [], 0.0, 1.0
    for timed in ladders:
        x = [start + index for index in range(len(timed))]
        highest = max(highest, _draw(figure, bench, timed, x, alone=op is not None))
        places += x
        mixed = len({each.precision for each in timed}) > 1
        names += [each.variant + (" (fp16)" if mixed and each.precision == "float16" else "") for each in timed]
        start = x[-1] + 1 + _GAP

    first, best = max(((timed[0], _best(timed)) for timed in ladders), key=lambda pair: _speedup(*pair))
    finding = f"{best.op}/{best.variant} is {times(_speedup(first, best))} as fast as {first.op}/{first.variant}"
    shape = f"At {ops[0].describe(first.shape)}" if op else "At GPT-2's sizes"
    where = f"{shape}; {origin(each for timed in ladders for each in timed)}. {_DASHES}"
    edge = 0.8 if op else 1.4  # an op's name can be wider than its ladder
    figure.update_layout(
        title=_theme.title(finding if op else f"The longest climb: {finding}", where),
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


def _time(bench: Bench, op: Op) -> list[Benchmark]:
    return [bench.time(trial) for trial in rungs(op) if bench.offers(trial) and not bench.why_not(trial.variant)]


def _speedup(first: Benchmark, other: Benchmark) -> float:
    return first.microseconds / other.microseconds


def _best(timed: list[Benchmark]) -> Benchmark:
    """A library is a yardstick, and no rung."""
    own = [each for each in timed if OPS[each.op].variant(each.variant).source]
    return min(own or timed, key=lambda each: each.microseconds)


def _draw(figure: go.Figure, bench: Bench, timed: list[Benchmark], x: list[float], *, alone: bool) -> float:
    """One op's bars and its ceiling. Returns the greatest height."""
    speedups = [_speedup(timed[0], each) for each in timed]
    labels = [
        f"{times(speedup)}<br>{duration(each.microseconds)}" for each, speedup in zip(timed, speedups, strict=True)
    ]
    ceiling = max(speedup / roofline(each, bench.ceilings).share for each, speedup in zip(timed, speedups, strict=True))
    figure.add_bar(
        name=timed[0].op,
        x=x,
        y=speedups,
        width=0.82,
        marker_color=[_theme.colour(each.variant) for each in timed],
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
        place = {"x": (x[0] + x[-1]) / 2, "y": math.log10(top), "yanchor": "bottom"}
        figure.add_annotation(text=text, **place, showarrow=False, font_size=11)
    return top
