"""Hold `gpt2lab.estimate` against measured times, and write the table and the plot of docs/estimate.md.

Usage: .venv/bin/python -m scripts.estimate_errors [--time-learners]

With --time-learners, on a GPU, it only times the kernels of tests/learners, and keeps their times beside them. On a
card other than the shipped recording's, it times the shipped variants too.
"""

import argparse
import itertools
import json
import statistics
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpt2lab.course.kernel_files import load_variants
from gpt2lab.files import file_name
from gpt2lab.measure.estimate.estimator import estimate_case
from gpt2lab.measure.kernel.benchmark import time_unchecked
from gpt2lab.measure.kernel.case import Case, case_for, compile_ahead, shipped
from gpt2lab.measure.kernel.check import run_case
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.recorded.evidence import ladder
from gpt2lab.measure.recorded.recording import read_recording
from gpt2lab.measure.sources import rates_for
from gpt2lab.measure.sweeping import gpu_is_lost
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.catalogue import OPS
from gpt2lab.report.document import Table, markdown
from gpt2lab.runtime.detection import gpu
from scripts.headlines import BLOCK
from scripts.kernels_doc import ROOT, shipped_recording

LEARNERS = ROOT / "tests" / "learners"
PAGE, PLOT = ROOT / "docs" / "estimate.md", ROOT / "docs" / "images" / "estimates.png"
_CLEARLY = 1.3  # two times that differ by more have a right order


class Pair(NamedTuple):
    case: Case
    measured: float
    estimated: float


class Errors(NamedTuple):
    median: float  # how many times too long or too short
    nine_in_ten: float
    in_order: float  # the share of the pairs of kernels, of one op and shape, that clearly differ


def errors_of(pairs: Sequence[Pair]) -> Errors:
    factors = [max(each.measured / each.estimated, each.estimated / each.measured) for each in pairs]
    orders = [
        slow.estimated > fast.estimated
        for fast, slow in itertools.permutations(pairs, 2)
        if (fast.case.op, fast.case.shape) == (slow.case.op, slow.case.shape)
        and slow.measured > _CLEARLY * fast.measured
    ]
    return Errors(statistics.median(factors), float(np.percentile(factors, 90)), statistics.mean(orders))


def shipped_cases() -> list[Case]:
    """Every variant with a source, at each of its op's real shapes that a recording has."""
    return [case for op in OPS.values() for case in ladder(op) if case.variant.source]


def shipped_pairs() -> list[Pair]:
    recording = read_recording(shipped_recording())
    found = [(case, recording.find("benchmark", case)) for case in shipped_cases()]
    timed = [(case, benchmark) for case, benchmark in found if benchmark and not benchmark.stale]
    rates = rates_for("H100")
    return [Pair(case, found.microseconds, estimate_case(case, rates).microseconds) for case, found in timed]


def learners_cases() -> list[Case]:
    return [case_for(each) for each in load_variants([str(LEARNERS / "kernels")])]


def is_held_out(case: Case) -> bool:
    """Half of the kernels, which must play no part in choosing a constant."""
    return zlib.crc32(case.variant.name.encode()) % 2 == 0


def kept_pairs() -> Iterator[tuple[str, list[Pair]]]:
    """For each card that has timed them: the shipped variants, and the learners' kernels that are held out."""
    groups = {"Shipped": shipped_cases(), "Learners', held out": [*filter(is_held_out, learners_cases())]}
    for path in sorted(LEARNERS.glob("*.json")):
        stored = json.loads(path.read_bytes())
        times, rates = stored["microseconds"], rates_for(stored["gpu"])
        for name, cases in groups.items():
            if timed := [case for case in cases if str(case) in times]:
                pairs = [Pair(case, times[str(case)], estimate_case(case, rates).microseconds) for case in timed]
                yield f"{name}, {stored['gpu']}", pairs


def time_learners() -> int:
    """A learner's is checked at its timed shape, on the GPU alone and in this process, as the tests emulate them all.

    A wrong one gets no time, and the others keep theirs. Returns the exit status.
    """
    device, times, cases = gpu(), dict[str, float](), learners_cases()
    if device.description != read_recording(shipped_recording()).gpu:
        cases += [case for case in shipped_cases() if not why_not_on(case.variant, device)]
    cases.sort(key=lambda case: (case.op.name, case.op.describe(case.shape), case.precision))  # to share references
    compile_ahead(cases, progress=True)
    for case in with_progress(cases, "timing", True):
        if not shipped(case.variant) and (failure := run_case(device, case).failure):
            print(f"{case} gets no time: {failure}", file=sys.stderr)
            if gpu_is_lost():
                break
            continue
        times[str(case)] = round(time_unchecked(case).microseconds, 2)
        stored = json.dumps({"gpu": device.description, "microseconds": times}, indent=1)
        (LEARNERS / file_name(device.description)).write_text(stored + "\n", encoding="utf-8")
    return int(len(times) < len(cases))


def table(groups: dict[str, list[Pair]]) -> str:
    rows = [
        {
            "Kernels": name,
            "Cases": str(len(pairs)),
            "Median error": f"{errors.median:.2f}",
            "Nine in ten within": f"{errors.nine_in_ten:.2f}",
            "Pairs in the right order": f"{errors.in_order:.1%}",
        }
        for name, pairs in groups.items()
        for errors in [errors_of(pairs)]
    ]
    return markdown(Table("estimates", rows))


def plot(groups: dict[str, list[Pair]]) -> bytes:
    from gpt2lab.views import style

    figure = style.empty_figure(x="Measured time (µs, log scale)", y="Estimated time (µs, log scale)")
    ends = np.array([1, 1e5])
    for factor in 1 / 2, 1, 2:
        line = {"color": "#5f6b78", "width": 1, "dash": "solid" if factor == 1 else "dot"}
        figure.add_scatter(x=ends, y=factor * ends, mode="lines", line=line, showlegend=False)
    for name, pairs in groups.items():
        x, y = [each.measured for each in pairs], [each.estimated for each in pairs]
        figure.add_scatter(x=x, y=y, mode="markers", marker={"size": 7, "opacity": 0.7}, name=name)
    median = errors_of([each for pairs in groups.values() for each in pairs]).median
    title = style.title(
        f"Half of the estimates are within {median:.2f} times of the truth", "The dotted lines are a factor of 2"
    )
    axis = {"type": "log", "range": [0, 5], "dtick": 1}
    legend = {"orientation": "v", "x": 0.02, "xanchor": "left", "y": 0.98, "yanchor": "top"}  # in the empty corner
    figure.update_layout(title=title, xaxis=axis, yaxis=axis, showlegend=True, legend=legend)
    return figure.to_image("png", 760, 560)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-learners", action="store_true")
    if parser.parse_args().time_learners:
        sys.exit(time_learners())
    groups = {f"Shipped, {read_recording(shipped_recording()).gpu}": shipped_pairs()}
    groups |= dict(kept_pairs())
    text = BLOCK.sub(lambda block: f"{block[1]}\n{table(groups)}\n\n{block[3]}", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(text, encoding="utf-8", newline="\n")
    PLOT.write_bytes(plot(groups))


if __name__ == "__main__":
    main()
