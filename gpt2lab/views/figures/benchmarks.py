"""Plots of a list of benchmarks: their share of the memory's bandwidth or of cuBLAS's speed, and their growth."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import benchmark, ceilings_of
from gpt2lab.measure.kernel.case import ShapeLike, case_for, target_for
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording
from gpt2lab.measure.results import Benchmark
from gpt2lab.measure.sources import recorded, recorded_sources, source_for, why_not_live
from gpt2lab.ops.call import lay_out
from gpt2lab.ops.catalogue import OPS, variant
from gpt2lab.ops.variant import PRECISIONS, Variant
from gpt2lab.views import style
from gpt2lab.views.alike import Memory, Time
from gpt2lab.views.style import figures

_LIMIT = "#5f6b78"
_ALIKE = 1.02  # closer than this, two rates are called the same


def plot_bandwidth(benchmarks: Sequence[Benchmark]) -> go.Figure:
    """The useful bytes a second of each benchmark, under its GPU's measured and theoretical bandwidth."""
    check_benchmarks(benchmarks, "plot_bandwidth")
    if len({each.gpu for each in benchmarks}) > 1:
        raise LabError("These benchmarks are of different GPUs, whose ceilings differ. Plot each GPU's apart.")
    ceilings = ceilings_of(benchmarks[0].gpu)
    copy, theory = ceilings.gigabytes_per_second, ceilings.theoretical_gigabytes_per_second
    names, rates = benchmark_names(benchmarks), [each.gigabytes_per_second for each in benchmarks]
    places = list(range(len(rates)))  # not the names, of which two may be alike

    figure = style.empty_figure(x="The fewest bytes that the op can move, over its time (GB/s)", y="")
    for name, rate, dash in ("a large copy", copy, "dash"), ("in theory", theory, "dot"):
        line = {"color": _LIMIT, "dash": dash, "width": 1.5}
        figure.add_scatter(
            x=[rate, rate], y=[-1, len(rates)], mode="lines", line=line, name=f"{name}: {rate:,.0f} GB/s"
        )
    figure.add_bar(
        x=rates,
        y=places,
        orientation="h",
        marker_color=[style.colour(each.variant) for each in benchmarks],
        text=[f"{each.gigabytes_per_second / copy:.0%}, {figures(each.microseconds)} µs" for each in benchmarks],
        hovertemplate="%{x:,.0f} GB/s<extra></extra>",
        showlegend=False,
    )
    _move_texts_beside(figure, 130)
    best = max(places, key=rates.__getitem__)
    finding = f"{names[best]} reaches {rates[best] / copy:.0%} of a copy's bandwidth"
    if rates[best] > _ALIKE * min(rates):
        finding += f", and {names[rates.index(min(rates))]} {min(rates) / copy:.0%}"
    elif len(rates) > 1:
        finding = f"These all reach about {rates[best] / copy:.0%} of a copy's bandwidth"
    figure.update_layout(
        title=style.title(finding, benchmark_origin(benchmarks)),
        height=190 + 38 * len(rates),
        title_y=1 - 26 / (190 + 38 * len(rates)),
        xaxis={"range": [0, 1.04 * max(theory, *rates)], "tickformat": ","},
        yaxis={
            "tickvals": places,
            "ticktext": [style.plain(name) for name in names],
            "range": [len(rates) - 0.4, -0.6],
            "showgrid": False,
        },
    )
    return figure


def _move_texts_beside(figure: go.Figure, pixels: int) -> None:
    """Those of the last bars added, into a margin that wide, where no ceiling's line can cross them."""
    bars = figure.data[-1].update(textposition="none")
    for place, text in zip(bars.y, bars.text, strict=True):
        figure.add_annotation(text=text, xref="paper", x=1.01, xanchor="left", y=place, showarrow=False)
    figure.update_layout(margin_r=pixels)


def plot_scaling(kernels: Sequence[Benchmark] | Variant, shapes: Sequence[ShapeLike] | None = None) -> go.Figure:
    """Attention's time and memory against T: a line for each variant and mask, from benchmarks at several lengths.

    Or pass a variant and its `shapes`. If a recording lacks one of those, all the times are estimates.
    """
    if isinstance(kernels, Variant):
        benchmarks, scratch = _at_shapes(kernels, shapes)
    else:
        check_benchmarks(kernels, "plot_scaling")
        benchmarks, scratch = list(kernels), [each.scratch_bytes for each in kernels]
    if any(each.op != "attention" for each in benchmarks):
        raise LabError("plot_scaling draws benchmarks of the op attention. Leave the others out.")
    lines: dict[str, dict[int, Time]] = {}
    megabytes = {}
    for name, each, extra in zip(benchmark_names(benchmarks, but="T"), benchmarks, scratch, strict=True):
        lines.setdefault(name, {})[each.shape["T"]] = each
        element = PRECISIONS[each.precision].activations.itemsize
        megabytes[name, each.shape["T"]] = (OPS[each.op].least_bytes(each.shape, element) + extra) / 1e6
    if any(len(line) < 2 for line in lines.values()):
        raise LabError("A line needs two lengths or more. Benchmark each variant and mask at several values of T.")

    figure = make_subplots(cols=2, horizontal_spacing=0.12)
    growth = {}
    for index, (name, line) in enumerate(lines.items()):
        lengths = sorted(line)
        first = line[lengths[0]]
        times = [line[T].microseconds for T in lengths]
        growth[name] = 2 ** math.log(times[-1] / times[-2], lengths[-1] / lengths[-2])
        look = {
            "x": lengths,
            "name": style.plain(name),
            "legendgroup": str(index),
            "mode": "lines+markers",
            "line": {
                "color": style.colour(first.variant),
                "dash": "solid" if first.shape["window"] is None else "dot",
            },
            # Open markers of growing size, so that lines which coincide all show.
            "marker": {"symbol": "circle-open", "size": 6 + 3 * (index % 4), "line_width": 2},
        }
        figure.add_scatter(y=times, row=1, col=1, **look)
        figure.add_scatter(y=[megabytes[name, T] for T in lengths], showlegend=False, row=1, col=2, **look)

    finding = "Doubling T multiplies the time by " + ", ".join(f"{by:.1f} for {name}" for name, by in growth.items())
    origin = f"{benchmark_origin(benchmarks, but='T')} The factors are of the last step."
    figure.update_layout(template=style.TEMPLATE, height=430, title=style.title(finding, origin))
    figure.update_xaxes(type="log", title="T (tokens)", tickvals=sorted({each.shape["T"] for each in benchmarks}))
    figure.update_yaxes(type="log", dtick="D2", tickformat=",~r")
    figure.update_yaxes(title="Time (µs)", col=1)
    figure.update_yaxes(title="Inputs, outputs and scratch (MB)", col=2)
    return figure


def _at_shapes(kernel: Variant, shapes: Sequence[ShapeLike] | None) -> tuple[list[Time], list[int]]:
    """Its times, and its bytes of scratch memory."""
    if isinstance(shapes, str) or not isinstance(shapes, Sequence) or not shapes:
        raise LabError(f"With a variant, plot_scaling takes a list of shapes, not {shapes!r}.")
    cases = [case_for(kernel, shape) for shape in shapes]
    measured = recorded_sources()[0] if why_not_live(kernel) and recorded_sources() else source_for(None)
    source = Memory().source_of_all(measured, cases)
    laid_out = (lay_out(case.op, kernel, case.shape, case.precision, target_for(None)) for case in cases)
    return [source.time(case) for case in cases], [program.buffer_bytes for program in laid_out]


def check_benchmarks(benchmarks: Sequence[Benchmark], caller: str) -> None:
    if not (isinstance(benchmarks, Sequence) and benchmarks and all(isinstance(b, Benchmark) for b in benchmarks)):
        raise LabError(f"{caller} takes a list of one or more results of gpt2lab.benchmark.")


def _traits(benchmark: Time, but: str) -> list[str]:
    """What was timed, in words, without the size `but`."""
    shape = [word for word in OPS[benchmark.op].describe(benchmark.shape).split() if not word.startswith(f"{but}=")]
    aligned = [f"aligned to {benchmark.alignment}"] if benchmark.alignment else []
    return [*shape, benchmark.precision, *aligned, f"L2 {benchmark.l2}"]


def _shared_traits(benchmarks: Sequence[Time], but: str) -> list[str]:
    first, *others = (_traits(each, but) for each in benchmarks)
    return [trait for trait in first if all(trait in other for other in others)]


def benchmark_names(benchmarks: Sequence[Time], but: str = "") -> list[str]:
    """Each benchmark's variant, with whatever sets it apart from the others of its op."""
    names = []
    for each in benchmarks:
        kin = [other for other in benchmarks if other.op == each.op]
        twins = [other.settings for other in kin if other.variant == each.variant]
        words = [each.variant if len(kin) == len(benchmarks) else f"{each.op}/{each.variant}"]
        words += [f"{key}={value}" for key, value in each.settings.items() if any(t.get(key) != value for t in twins)]
        words += [trait for trait in _traits(each, but) if trait not in _shared_traits(kin, but)]
        if each.precision not in [*words, *_shared_traits(benchmarks, but)]:
            words.append(each.precision)
        if len({other.gpu for other in benchmarks}) > 1:
            words.append(f"on {each.gpu}")
        names.append(" ".join(words))
    return names


def benchmark_origin(benchmarks: Sequence[Time], but: str = "") -> str:
    text = "; ".join([style.origin(benchmarks), ", ".join(_shared_traits(benchmarks, but))]).rstrip("; ")
    return f"{text[0].upper()}{text[1:]}."


def plot_throughput(benchmarks: Sequence[Benchmark] | Mapping[str, Benchmark]) -> go.Figure:
    """Each matmul's speed in percent of cuBLAS's, at its own shape and precision, on its own GPU.

    A live time is set against a live one, and a recorded time against a recorded one. A dict's keys label its bars.
    """
    labels = None
    if isinstance(benchmarks, Mapping):
        labels, benchmarks = [str(label) for label in benchmarks], list(benchmarks.values())
    check_benchmarks(benchmarks, "plot_throughput")
    if any(each.op != "matmul" for each in benchmarks):
        raise LabError("plot_throughput draws benchmarks of the op matmul. Leave the others out.")
    yardsticks: dict[str, Benchmark] = {}
    shares = []
    for each in benchmarks:
        key = repr((each.gpu, each.origin, each.shape, each.precision, each.l2))
        if key not in yardsticks:
            yardsticks[key] = _yardstick(each)
        shares.append(100 * yardsticks[key].microseconds / each.microseconds)
    names, places = labels or benchmark_names(benchmarks), list(range(len(shares)))

    figure = style.empty_figure(x="Speed, in percent of cuBLAS at the same shape and precision", y="")
    figure.add_bar(
        x=shares,
        y=places,
        orientation="h",
        marker_color=[style.colour(each.variant) for each in benchmarks],
        text=[
            f"<b>{figures(share)}%</b>: {figures(each.microseconds)} µs, {figures(each.teraflops)} TFLOP/s"
            for share, each in zip(shares, benchmarks, strict=True)
        ],
        hovertemplate="%{x:.1f}% of cuBLAS<extra></extra>",
    )
    _move_texts_beside(figure, 256)
    figure.add_vline(100, line={"dash": "dash", "width": 1.5}, annotation_text="cuBLAS", annotation_position="top")
    best = max(places, key=shares.__getitem__)
    finding = f"{names[best]} reaches {figures(shares[best])}% of cuBLAS"
    if len(shares) > 1:
        finding += f", and {names[shares.index(min(shares))]} {figures(min(shares))}%"
    height = 180 + 34 * len(shares)
    return figure.update_layout(
        title=style.title(finding, benchmark_origin(benchmarks)) | {"y": 1 - 26 / height},
        height=height,
        xaxis_range=[0, 1.05 * max(100, *shares)],
        yaxis={
            "tickvals": places,
            "ticktext": [style.plain(name) for name in names],
            "autorange": "reversed",
            "showgrid": False,
        },
    )


def _yardstick(of: Benchmark) -> Benchmark:
    cublas = variant("matmul", "cublas")
    options: dict[str, Any] = {"shape": of.shape, "precision": of.precision, "l2": of.l2}
    if of.origin == "live":
        return benchmark(cublas, **options)

    def look_up(recording: Recording) -> Benchmark:
        if recording.gpu != of.gpu:
            raise NotRecordedError
        return recording.benchmark(cublas, **options)

    return recorded(look_up, f"cuBLAS's time at this shape on {of.gpu}", "the time beside it is a recorded one")
