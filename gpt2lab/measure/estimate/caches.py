"""L1 and L2. A sector is still in a cache if less than the cache holds has been touched since it last was."""

from dataclasses import dataclass

import numpy as np

from gpt2lab.emulator.analysis.traffic import SECTOR
from gpt2lab.emulator.sampling.sample import Sample
from gpt2lab.emulator.sampling.watch import LINE, Site

SURE_SHARE = 0.5  # no cache drops exactly its oldest line, so hits begin to fade at this share of its size


def earlier_touch(keys: np.ndarray) -> np.ndarray:
    """For each touch, the place of the last one before it with the same key, or -1."""
    order = np.argsort(keys, kind="stable")
    earlier = np.full(len(keys), -1)
    again = keys[order[1:]] == keys[order[:-1]]
    earlier[order[1:][again]] = order[:-1][again]
    return earlier


def reuse_distances(earlier: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each touch, about how many different bytes were touched since its earlier one. Infinite where it has none.

    Of a stretch of touches, those are different whose own earlier touch lies further back than its start. So the
    distance follows from the length of the stretch, and from how long all the gaps are.
    """
    clock = np.cumsum(sizes, dtype=float)
    gaps = np.where(earlier < 0, np.inf, clock - clock[earlier])
    finite = gaps[earlier >= 0]
    if not finite.size:
        return gaps
    edges = np.concatenate([[0], np.geomspace(finite.min() / 2, finite.max() * 1.01, 200)])
    longer = 1 - np.cumsum(np.histogram(finite, edges, weights=sizes[earlier >= 0])[0]) / clock[-1]
    return np.interp(gaps, edges, np.concatenate([[0], np.cumsum(longer * np.diff(edges))]), right=np.inf)


def chance_of_miss(distance: np.ndarray | float, capacity: float) -> np.ndarray:
    return np.clip((distance / capacity - SURE_SHARE) / (1 - SURE_SHARE), 0, 1)


def uses_l1(site: Site) -> bool:
    """Stores and atomics go through to L2, and so do loads that ask to."""
    return site.kind == "load" and not site.instruction.has("cg", "cv", "volatile", "relaxed", "acquire", "bulk")


def l1_misses(sample: Sample, capacity: float, blocks_served: float) -> tuple[np.ndarray, np.ndarray]:
    """For each site: the sectors that go on to L2 when a whole block runs it once, and the chance that any does.

    `capacity` is one block's share. What all blocks read is missed only by the first that a multiprocessor serves.
    NaN stands for a site that the block did not use.
    """
    touches, count = sample.of_block, len(sample.sites)
    lines = touches.sectors // (LINE // SECTOR)
    opens_line = np.ones(len(lines), bool)  # a line takes its room however few of its sectors are used
    opens_line[1:] = (lines[1:] != lines[:-1]) | (touches.steps[1:] != touches.steps[:-1])
    of_lines = reuse_distances(earlier_touch(lines[opens_line]), np.full(opens_line.sum(), LINE))
    is_new = earlier_touch(touches.sectors) < 0
    is_common = np.array([each.is_common for each in sample.tallies], bool)[touches.sites]
    lost = chance_of_miss(of_lines[np.cumsum(opens_line) - 1], capacity)
    stays = 1 - chance_of_miss(SECTOR * float((is_new & is_common).sum()), capacity * blocks_served)
    misses = np.where(is_new, 1 - is_common * stays * (1 - 1 / blocks_served), lost)
    starts = np.flatnonzero(np.diff(touches.steps, prepend=-1))
    waits = np.maximum.reduceat(misses, starts) if starts.size else misses
    with np.errstate(invalid="ignore"):
        accesses = np.bincount(touches.sites[starts], minlength=count)
        return np.bincount(touches.sites, misses, count) / accesses, np.bincount(
            touches.sites[starts], waits, count
        ) / accesses


@dataclass(frozen=True, kw_only=True)
class L2Misses:
    """Bytes of the whole launch, for each site."""

    first: np.ndarray  # that nothing in the launch has touched before
    again: np.ndarray  # that L2 has dropped since

    def total(self, first_missed: float) -> np.ndarray:
        return self.first * first_missed + self.again


def l2_misses(sample: Sample, requested: np.ndarray, capacity: float, wave: int) -> L2Misses:
    """A read misses if its sector is gone. A write costs DRAM's time if the last write to its sector has gone there.

    `requested` is the bytes that reach L2 from each site. The blocks of a `wave` run side by side.
    """
    touches, count = sample.of_grid, len(sample.sites)
    order = np.lexsort((touches.steps, touches.blocks // wave))
    sites, sectors, blocks = touches.sites[order], touches.sectors[order], touches.blocks[order]
    writes = np.array([site.kind != "load" for site in sample.sites], bool)
    earlier = earlier_touch(sectors)
    sizes = SECTOR * sample.widening[sites]
    lost = chance_of_miss(reuse_distances(earlier, sizes), capacity)
    is_first = np.where(writes[sites], earlier_touch(2 * sectors + writes[sites]) < 0, earlier < 0)
    is_shared = ~is_first & (blocks[earlier] != blocks)
    first = np.bincount(sites, is_first, count) * sample.stands_for * SECTOR
    again = np.bincount(sites, lost * ~is_first, count) * sample.stands_for * SECTOR
    first = np.where(np.bincount(sites, minlength=count) > 0, first, requested)

    arrays = np.array([site.array for site in sample.sites])
    for array, is_write in set(zip(arrays.tolist(), writes.tolist(), strict=True)):
        own = (arrays == array) & (writes == is_write)
        if (first[own] > requested[own]).any():  # the scouts need not use an array's sites as the other threads do
            for misses in first, again:
                misses[own] = requested[own] * min(1, misses[own].sum() / max(requested[own].sum(), 1))
        # What was scaled up from a part of the grid may exceed the array. Then the other parts touch the same sectors.
        if (total := first[own].sum()) > sample.array_bytes[array]:
            seen = is_shared & own[sites]
            sweeps = sample.array_bytes[array] / max(sizes[is_first & own[sites]].sum(), 1)  # such parts cover it once
            chance = lost[seen].mean() if seen.any() else chance_of_miss(sweeps * sizes[earlier < 0].sum(), capacity)
            excess = first * own * (1 - sample.array_bytes[array] / total)
            first, again = first - excess, again + excess * chance
    return L2Misses(first=first, again=np.minimum(again, requested - first))
