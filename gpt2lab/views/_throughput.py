"""Benchmarks of matmul as a share of cuBLAS's speed."""

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._instruments import benchmark
from gpt2lab.measure._recording import NotRecordedError, Recording
from gpt2lab.measure._results import Benchmark
from gpt2lab.measure._sources import recorded
from gpt2lab.ops._catalogue import variant
from gpt2lab.views import _style
from gpt2lab.views._benchmark_plots import benchmark_names, benchmark_origin, check_benchmarks
from gpt2lab.views._style import figures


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

    figure = _style.empty_figure(x="Speed, in percent of cuBLAS at the same shape and precision", y="")
    figure.add_bar(
        x=shares,
        y=places,
        orientation="h",
        marker_color=[_style.colour(each.variant) for each in benchmarks],
        text=[
            f"{figures(share)}%: {figures(each.microseconds)} µs, {figures(each.teraflops)} TFLOP/s"
            for share, each in zip(shares, benchmarks, strict=True)
        ],
        textposition=["inside" if share > 0.55 * max(100, *shares) else "outside" for share in shares],
        hovertemplate="%{x:.1f}% of cuBLAS<extra></extra>",
    )
    figure.add_vline(100, line={"dash": "dash", "width": 1.5}, annotation_text="cuBLAS", annotation_position="top")
    best = max(places, key=shares.__getitem__)
    finding = f"{names[best]} reaches {figures(shares[best])}% of cuBLAS"
    if len(shares) > 1:
        finding += f"; the lowest, {figures(min(shares))}%"
    height = 180 + 34 * len(shares)
    return figure.update_layout(
        title=_style.title(finding, benchmark_origin(benchmarks)) | {"y": 1 - 26 / height},
        height=height,
        xaxis_range=[0, 1.05 * max(100, *shares)],
        yaxis={
            "tickvals": places,
            "ticktext": [_style.plain(name) for name in names],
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
