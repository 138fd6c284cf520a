"""The time that each resource alone would take for a launch, and the time of them all together."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from gpt2lab.emulator.analysis.traffic import SECTOR
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.sampling.watch import LINE
from gpt2lab.measure.estimate.caches import chance_of_miss
from gpt2lab.measure.estimate.chain import Chain, Timing
from gpt2lab.measure.estimate.demands import Demands
from gpt2lab.measure.estimate.instructions import cost_of

LAUNCH, BLOCK_STARTS, LATENCY, LAST_WAVE = "launch", "block starts", "latency", "last wave"
DRAM, L2, ATOMICS = "DRAM", "L2", "atomics"

OVERLAP = 3.5  # times combine as the root of the sum of this power: two equal limits take 22% longer than one
_UNEVEN = 1.1
_COPY_ENGINE_LATENCY = 500  # cycles beyond those of a load, until a tile has landed and its barrier says so
_UNROLLED = 1.5  # the machine code is so much longer than the PTX only where ptxas has unrolled loops


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """Of one launch, in microseconds."""

    microseconds: float
    limits: dict[str, float]
    causes: dict[str, Counter[Instruction]]  # for each limit, what each instruction adds to it
    busiest_unit: str  # of a multiprocessor


def bounds_of(demands: Demands, first_missed: float) -> Bounds:
    """`first_missed` is the share of the launch's arrays that is not in L2 when it starts."""
    sample, rates, multiprocessors = demands.sample, demands.rates, demands.rates.card.multiprocessors
    microsecond = 1e3 * rates.gigahertz  # in cycles
    causes: defaultdict[str, Counter[Instruction]] = defaultdict(Counter)
    per_visit: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(sample.code)))
    for instruction, cycles in demands.cycles.items():
        for unit, count in cycles.items():
            if count:
                per_visit[unit][demands.home[instruction]] += count / microsecond
                causes[unit][instruction] = (
                    count * demands.runs[demands.home[instruction]] / microsecond / multiprocessors
                )
    units = {unit: causes[unit].total() for unit in per_visit}
    busiest = np.max([each @ sample.counts.sum(axis=2) for each in per_visit.values()], axis=0)  # of a sampled block
    unevenness = _finish(demands, busiest, multiprocessors) / (busiest @ sample.shares / multiprocessors)

    dram = demands.l2_misses.total(first_missed)
    for site, reaching, missing in zip(sample.sites, demands.l2_bytes, dram, strict=True):
        causes[L2][site.instruction] += reaching / rates.l2_gigabytes_per_second / 1e3
        causes[DRAM][site.instruction] += missing / rates.dram_gigabytes_per_second / 1e3
    causes[ATOMICS] = Counter(
        {each: turns * rates.atomic_cycles / microsecond for each, turns in _turns(demands).items()}
    )
    alone, together, causes[LATENCY] = _lifetimes(
        demands, dram / np.maximum(demands.l2_bytes, 1), busiest * microsecond
    )
    latency, in_step = (
        _finish(demands, each / microsecond, multiprocessors * demands.resident) for each in (alone, together)
    )
    others = {
        **{name: causes[name].total() for name in (L2, DRAM, ATOMICS)},
        BLOCK_STARTS: demands.blocks * rates.block_nanoseconds / 1e3,
    }
    times = [*(unevenness * each for each in units.values()), *others.values(), in_step]
    # Unlike an empty kernel, it fetches its code and its constants from L2, and waits for its last stores to get there.
    launch = rates.launch_microseconds + 3 * rates.l2_latency / microsecond
    limits = {**units, **others, LATENCY: latency, LAUNCH: launch}
    top = max(units, key=units.__getitem__)
    if unevenness > _UNEVEN:
        limits[LAST_WAVE], causes[LAST_WAVE] = unevenness * units[top], causes[top]
    # The units are idle while the first loads are on their way, and memory is while the last ones are used.
    trips = 2 * (rates.dram_latency if dram.sum() else rates.l2_latency) / microsecond
    ramp = min(trips, latency, max(times[:-1]))
    total = launch + ramp + sum(each**OVERLAP for each in times) ** (1 / OVERLAP)
    return Bounds(microseconds=total, limits=limits, causes=causes, busiest_unit=top)


def _finish(demands: Demands, times: np.ndarray, places: int) -> float:
    """When the last block ends, if each starts at the first place that is free. `times` are the sampled blocks'."""
    each = times[demands.sample.likes] * demands.sample.scales
    if len(each) < demands.blocks:
        return float(each.mean()) * math.ceil(demands.blocks / places)
    ends = [0.0] * places
    for time in each.tolist():
        heapq.heapreplace(ends, ends[0] + time)
    return max(ends)


def _lifetimes(
    demands: Demands, dram_shares: np.ndarray, busiest: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Counter[Instruction]]:
    """The cycles of each sampled block's slowest warp, those of the whole block, and what the warps wait for.

    The two differ where barriers keep a block's warps in step: then all wait at once, and all need a unit at once.
    """
    sample = demands.sample
    written = sum(cost_of(each).issue for each in demands.home)
    timing = cache(partial(demands.timing, dram_shares=dram_shares))
    chain = Chain(sample, timing, is_unrolled=demands.used.instructions > _UNROLLED * written)
    busy, waits = np.zeros((2, len(sample.code)))
    causes = Counter[Instruction]()
    for at, duration in chain.durations.items():
        busy[at], waits[at] = duration.busy, duration.waiting
        causes.update({each: cycles * demands.runs[at] for each, cycles in duration.waits.items()})
    names = {each.name for each in demands.cycles if not each.has("warp")}
    if "mbarrier" in names or names.isdisjoint(("bar", "barrier")):  # each warp goes at its own pace
        alone = np.tensordot(busy + waits, sample.counts, 1).max(axis=1)
        alone = _with_ring(demands, alone, timing)
        return alone, alone, causes
    slowest = sample.counts.max(axis=2)  # at each barrier, all warps wait for the slowest
    return (busy + waits) @ slowest, waits @ slowest + np.maximum(busy @ slowest, busiest), causes


def _with_ring(demands: Demands, alone: np.ndarray, timing: Callable[[Instruction], Timing]) -> np.ndarray:
    """A stage that the copy engine fills is used, and only then filled again. So few stages leave the warps waiting."""
    sample, lifetimes = demands.sample, alone
    for site, tally in zip(sample.sites, sample.tallies, strict=True):
        if site.kind == "load" and tally.requests and (stages := sample.stages.get(site.instruction)):
            trip = timing(site.instruction).latency + _COPY_ENGINE_LATENCY
            refills = sample.counts[demands.home[site.instruction]].max(axis=1) * tally.requests / stages
            lifetimes = np.maximum(lifetimes, np.maximum(alone + trip, alone / stages + refills * trip))
    return lifetimes


def _turns(demands: Demands) -> dict[Instruction, float]:
    """Updates to one cache line take turns in L2. Only the lines of the blocks that run together work side by side."""
    sample, touches, turns = demands.sample, demands.sample.of_grid, {}
    in_first_wave = touches.blocks < demands.resident * demands.rates.card.multiprocessors
    for at, (site, tally) in enumerate(zip(sample.sites, sample.tallies, strict=True)):
        if site.kind == "atomic" and site.space == "global":
            scouted = np.unique(touches.sectors[in_first_wave & (touches.sites == at)] // (LINE // SECTOR)).size
            lines = min(sample.array_bytes[site.array] / LINE, max(scouted, 1) * sample.widening[at])
            turns[site.instruction] = demands.site_runs[at] * max(tally.sectors, tally.turns) / max(lines, 1)
    return turns


def first_missed(launches: list[Demands], is_cold: bool) -> float:
    """The share of their arrays that is not in L2. With a warm L2, the same launches have just run."""
    touched = 0.0
    for each in launches:
        by_array: defaultdict[tuple[int, bool], float] = defaultdict(float)
        for site, size in zip(each.sample.sites, each.l2_misses.first, strict=True):
            by_array[site.array, site.kind == "load"] += size
        arrays = {array for array, _ in by_array}
        touched = max(touched, sum(max(by_array[array, False], by_array[array, True]) for array in arrays))
    return 1 if is_cold else float(chance_of_miss(touched, launches[0].rates.l2_bytes))
