"""Puts an estimate into words: its bottleneck, the source lines behind it, and how far to trust it."""

import math
from collections import Counter

from gpt2lab.emulator.lanes import WARP
from gpt2lab.emulator.ptx.syntax import Instruction, Location, line_of
from gpt2lab.measure.estimate import bounds, demands
from gpt2lab.measure.estimate.demands import Demands
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.results import LineShare, Traffic
from gpt2lab.runtime.compiler import Kernel

_MOST_LINES, _LEAST_SHARE = 5, 0.03
_CHECKED_CARDS = "H100", "H200"
MEDIAN_ERROR, USUAL_ERROR = 1.2, 1.9  # of half the learners' kernels that were held out, and of nine in ten
_CAUSES = {
    demands.ISSUE: "the number of its instructions: a multiprocessor starts four a cycle",
    demands.FLOAT32: "float32 arithmetic",
    demands.LOGIC: "comparisons and work on bits, such as in its indices",
    demands.SPECIAL: "exponentials, reciprocals and conversions, of which a multiprocessor does 16 a cycle",
    demands.FLOAT64: "arithmetic on doubles. A literal such as 0.5 is a double, and 0.5f is a float",
    demands.TENSOR: "the tensor cores",
    demands.CONSTANT: "the constant cache, which serves a warp's different addresses one after another",
    demands.L1_TO_L2: "the path between a multiprocessor and L2",
    bounds.ATOMICS: "atomics that take turns at one address",
    bounds.LAUNCH: "its launch: the work takes less time than starting a kernel",
}


def explanation(bottleneck: str, main: Demands, busiest_unit: str, traffic: Traffic) -> str:
    """`main` is the launch that adds most to the bottleneck."""
    if bottleneck != bounds.LAST_WAVE:
        return f"It is bound by {_cause(bottleneck, main, traffic)}."
    count = main.rates.card.multiprocessors
    spread = f"fills only {main.blocks} of" if main.blocks < count else "is spread unevenly over"
    return (
        f"Its grid {spread} {count} multiprocessors, and the busiest is bound by {_cause(busiest_unit, main, traffic)}."
    )


def _cause(limit: str, main: Demands, traffic: Traffic) -> str:
    card = main.rates.card
    if limit == bounds.LATENCY:
        warps = main.resident * math.ceil(math.prod(main.used.block) / WARP)
        used = (
            ""
            if main.blocks >= card.multiprocessors
            else f". Its grid fills only {main.blocks} of {card.multiprocessors}"
        )
        return f"latency: warps wait for results, and a multiprocessor has {warps} of a possible {card.warps}{used}"
    if limit == bounds.BLOCK_STARTS:
        return f"the rate at which blocks start: it has {main.blocks:,}, each with little to do"
    if limit == bounds.DRAM:
        moved = main.l2_misses.total(1).sum()
        return f"DRAM: it moves {moved / 1e6:,.1f} MB, and the op needs {traffic.least_bytes / 1e6:,.1f}"
    if limit == bounds.L2:
        return f"L2, which is asked for {main.l2_bytes.sum() / 1e6:,.1f} MB"
    if limit == demands.L1:
        return f"L1 and shared memory, which serve one cache line or one wavefront a cycle: {_l1_work(main)}"
    return _CAUSES[limit]


def _l1_work(main: Demands) -> str:
    def total(field: str, space: str) -> float:
        pairs = zip(main.sample.sites, main.sample.tallies, main.site_runs, strict=True)
        return sum(
            getattr(tally, field) * runs for site, tally, runs in pairs if site.space == space and site.kind != "copy"
        )

    if (wavefronts := total("wavefronts", "shared")) > total("lines", "global"):
        if (share := total("conflicts", "shared") / wavefronts) < 0.005:
            return "it has no bank conflicts to mend, so it must ask less of shared memory"
        return f"{share:.0%} of its wavefronts are bank conflicts"
    if requests := total("requests", "global"):
        return f"a warp's access to global memory touches {total('lines', 'global') / requests:.1f} lines"
    return "it works on arrays in local memory, or shuffles"


def line_shares(causes: Counter[Instruction], kernel: Kernel) -> tuple[LineShare, ...]:
    """An instruction of a header counts for the line of the kernel's own file that calls it."""
    by_line = Counter[Location]()
    for instruction, amount in causes.items():
        if places := [each for each in instruction.locations if each.file == kernel.file] or instruction.locations:
            by_line[places[0]] += amount
    total = causes.total()
    return tuple(
        LineShare(
            file=at.file,
            line=at.line,
            text=line_of(kernel.sources[at.file], at.line).strip(),
            share=float(amount / total),
        )
        for at, amount in by_line.most_common(_MOST_LINES)
        if amount > _LEAST_SHARE * total
    )


def known_error(rates: Rates) -> str:
    error = (
        f"On Hopper cards, half of the estimates for new kernels are within {MEDIAN_ERROR} times of the truth, "
        f"and nine in ten within {USUAL_ERROR}."
    )
    if any(name in rates.gpu for name in _CHECKED_CARDS):
        return error
    return f"Estimates for this card are unchecked, and rest on {rates.origin} figures. {error}"
