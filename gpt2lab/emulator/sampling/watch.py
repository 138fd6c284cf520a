"""Stands in for memory during a walk. It notes every access, and does only those whose values are needed."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpt2lab.emulator.analysis.traffic import SECTOR, WORD, sector_counts, wavefront_counts
from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.lanes import WARP, by_lane, first_of, spread
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import Access, element_type

LINE = 128  # bytes of a cache line
_IDLE = -1
_MOST_TOUCHES = 2_000_000  # of one block
_SCOUTED_TOUCHES = 400_000


class Site(NamedTuple):
    """One instruction's accesses of one kind to one array."""

    instruction: Instruction
    kind: str  # "load", "store", "atomic", or "copy" for the write of an asynchronous copy
    space: str
    array: int  # its address


@dataclass
class Tally:
    """Sums over a site's studied accesses."""

    requests: float = 0  # one for each warp that takes part
    lanes: float = 0  # none for the copy engine
    bytes: float = 0
    sectors: float = 0
    lines: float = 0
    wavefronts: float = 0
    conflicts: float = 0
    addresses: float = 0  # that differ, within each warp
    turns: float = 0  # how many lanes name a warp's most popular address
    is_common: bool = True  # every block touches the same addresses

    def over(self, runs: float) -> "Tally":
        sums = {name: value / runs for name, value in vars(self).items() if name != "is_common"}
        return Tally(**sums, is_common=self.is_common)


class Watch:
    """An access that would fault gives zeros. With laps passed over and no waits, the kernel may not be to blame."""

    races = None

    def __init__(self, memory: Memory, shape: tuple[int, int, int], needed: Collection[Instruction]) -> None:
        self._memory, self._needed, self.region_at = memory, needed, memory.region_at
        self.touches: list[
            tuple[int, int, np.ndarray, np.ndarray]
        ] = []  # of global memory: step, site, blocks, sectors
        self.shape, self.regions, self.blocks = shape, memory.regions, memory.blocks
        self.weight = 0  # of the accesses that come now, in the tallies
        self.sites: dict[Site, int] = {}  # numbered
        self.stages: defaultdict[Instruction, set[int]] = defaultdict(set)  # a bulk copy's places in shared memory
        self.tickets: defaultdict[Instruction, list[np.ndarray]] = defaultdict(list)  # what atomics gave each block

    def note(self, site: Site, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> None:
        raise NotImplementedError

    def note_bulk(self, site: Site, first: np.ndarray, size: np.ndarray, mask: np.ndarray) -> None:
        """Each of these threads has the copy engine move `size` bytes, which count as lying from `first` on."""
        raise NotImplementedError

    def site_of(self, instruction: Instruction, kind: str, address: int) -> Site | None:
        if (region := self.region_at(address)) is None:
            return None
        site = Site(instruction, kind, region.space, region.start)
        self.sites.setdefault(site, len(self.sites))
        return site

    def load(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> np.ndarray:
        if self._admit(access, base, offset, mask):
            with suppress(FaultError):
                return self._memory.load(access, base, offset, mask)
        return np.zeros((1, 1, base.shape[2], 1), element_type(access.width))

    def store(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray, vector: np.ndarray) -> None:
        if self._admit(access, base, offset, mask):
            with suppress(FaultError):
                self._memory.store(access, base, offset, mask, vector)

    def update(
        self,
        access: Access,
        base: np.ndarray,
        offset: int,
        mask: np.ndarray,
        combine: Callable[..., np.ndarray],
        operands: list[np.ndarray],
    ) -> np.ndarray:
        if self._admit(access, base, offset, mask):
            with suppress(FaultError):
                return self._memory.update(access, base, offset, mask, combine, operands)
        return np.zeros((1, 1, 1), operands[0].dtype)

    def _admit(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> bool:
        instruction = access.instruction
        if not instruction.has("param"):
            address = (base.item(0) if mask.item(0) else first_of(mask, base)) + offset
            if site := self.site_of(instruction, access.kind, address):
                self.note(site, access, base, offset, mask)
        return instruction in self._needed


class ScoutWatch(Watch):
    """Keeps the global sectors that the scouts touch. Where they are many, it keeps the same share of every address."""

    def __init__(self, memory: Memory, shape: tuple[int, int, int], needed: Collection[Instruction]) -> None:
        super().__init__(memory, shape, needed)
        self._step = 0
        self.thinning = 1  # one sector in so many is kept
        self._kept = 0
        self._rows = spread(np.arange(shape[0]).reshape(-1, 1, 1), shape)

    def note(self, site: Site, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> None:
        if site.space == "global":
            self._touch(site, (base[..., :1].view(np.int64) + offset) // SECTOR, mask[..., :1])  # wmma spreads them

    def note_bulk(self, site: Site, first: np.ndarray, size: np.ndarray, mask: np.ndarray) -> None:
        self._touch(site, first // SECTOR, mask)

    def update(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray, *rest: Any) -> np.ndarray:
        before = super().update(access, base, offset, mask, *rest)
        if access.space != "shared" and access.instruction in self._needed and not access.instruction.has("cas"):
            first = spread(mask, self.shape).argmax(axis=1, keepdims=True)
            self.tickets[access.instruction].append(np.take_along_axis(spread(before, self.shape), first, axis=1))
        return before

    def _touch(self, site: Site, sectors: np.ndarray, mask: np.ndarray) -> None:
        self._step += 1
        chosen = spread(mask if self.thinning == 1 else mask & self._keeps(sectors), self.shape)
        self.touches.append((self._step, self.sites[site], self._rows[chosen], spread(sectors, self.shape)[chosen]))
        self._kept += len(self.touches[-1][2])
        if self._kept > _SCOUTED_TOUCHES:
            self.thinning *= 2
            self.touches = [
                (time, number, rows[kept], sectors[kept])
                for time, number, rows, sectors in self.touches
                if (kept := self._keeps(sectors)).any()
            ]
            self._kept = sum(len(each[2]) for each in self.touches)

    def _keeps(self, sectors: np.ndarray) -> np.ndarray:
        """By a hash of the address, so that a sector is kept at all its touches or at none."""
        mixed = sectors.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return mixed <= np.uint64(2**64 // self.thinning - 1)


class SampleWatch(Watch):
    """Tallies whole warps' accesses, and keeps every global sector that the block `focus` touches."""

    def __init__(
        self,
        memory: Memory,
        shape: tuple[int, int, int],
        needed: Collection[Instruction],
        focus: int,
        scouts: np.ndarray,
        shares: np.ndarray,
    ) -> None:
        """`shares` has for each block how many of the grid's it stands for."""
        super().__init__(memory, shape, needed)
        self.tallies: defaultdict[Site, Tally] = defaultdict(Tally)
        self._by_array: defaultdict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(
            list
        )  # all, and the scouts'
        self._focus, self._kept, self._shares = focus, 0, shares
        self._is_scout = np.isin(np.arange(shape[1] * WARP), scouts).reshape(-1, WARP)
        self._costs: dict[tuple[object, ...], tuple[dict[str, float], object]] = {}

    def note(self, site: Site, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> None:
        shift, width = access.instruction.merged or (0, access.width)
        if self.weight and width:
            self._tally(site, base, offset + shift, mask, width)
        if site.space == "global" and self._kept < _MOST_TOUCHES:
            busy = spread(mask, self.shape)[self._focus]
            sectors = (spread(base, self.shape)[self._focus].view(np.int64) + offset) // SECTOR
            self._touch(site, np.unique(sectors[busy]), sectors[busy & self._is_scout])

    def note_bulk(self, site: Site, first: np.ndarray, size: np.ndarray, mask: np.ndarray) -> None:
        tally = self.tallies[site]
        tally.requests += self.weight * self.total(by_lane(mask))
        tally.bytes += self.weight * self.total(by_lane(size * mask))
        tally.sectors = tally.bytes / SECTOR
        tally.is_common = False

    def update(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray, *rest: Any) -> np.ndarray:
        """A counter that all blocks share gives what it gave their scouts, which ran with all the others."""
        before = super().update(access, base, offset, mask, *rest)
        tickets = self.tickets.get(access.instruction)
        return (tickets.pop(0) if len(tickets) > 1 else tickets[0]) if tickets else before

    def total(self, amounts: np.ndarray) -> float:
        """Over the whole grid, of amounts by block and by warp, and perhaps by lane."""
        by_warp = amounts.sum(axis=2) if amounts.ndim == 3 else amounts
        return float(spread(by_warp, self.shape[:2]).sum(axis=1) @ self._shares)

    def widening(self, sites: list[Site], tallies: list[Tally]) -> np.ndarray:
        """For each site, how many sectors a block touches for every one that its scouts do."""
        ratios = {}
        for array, pairs in self._by_array.items():
            touched, scouted = (np.unique(np.concatenate(each)).size for each in zip(*pairs, strict=True))
            ratios[array] = touched / max(scouted, 1)
        return np.array(
            [
                ratios.get(site.array, 1) if tally.lanes else tally.sectors / (tally.requests or 1)
                for site, tally in zip(sites, tallies, strict=True)
            ]
        )

    def _touch(self, site: Site, sectors: np.ndarray, scouted: np.ndarray) -> None:
        if sectors.size:
            self.touches.append((len(self.touches), self.sites[site], np.zeros(sectors.size, np.int8), sectors))
            self._by_array[site.array].append((sectors, scouted))
            self._kept += sectors.size

    def _tally(self, site: Site, base: np.ndarray, offset: int, mask: np.ndarray, width: int) -> None:
        phase = offset % (LINE if site.space == "global" else WORD)
        key = id(base), id(mask), phase, width, site.kind, site.instruction.name
        if key not in self._costs:  # the arrays are kept, so that their identities stay their own
            addresses = by_lane(np.where(mask, base.astype(np.int64) + phase, _IDLE))
            costs = {name: self.total(each) for name, each in _costs(site, addresses, width).items()}
            self._costs[key] = costs, (base, mask)
        tally = self.tallies[site]
        for name, cost in self._costs[key][0].items():
            setattr(tally, name, getattr(tally, name) + self.weight * cost)
        tally.is_common &= len(base) == 1 < self.shape[0]


def _costs(site: Site, addresses: np.ndarray, width: int) -> dict[str, np.ndarray]:
    """For each warp."""
    busy = addresses != _IDLE
    costs = {"requests": busy.any(axis=2), "lanes": busy, "bytes": busy * width}
    if site.space == "global":
        costs["sectors"] = sector_counts(addresses)[0]
        costs["lines"] = sector_counts(np.where(busy, addresses // LINE * SECTOR, _IDLE))[0]
    elif site.space == "shared":
        may_pair = site.kind == "load" and site.instruction.name != "ldmatrix"
        costs["wavefronts"], costs["conflicts"] = wavefront_counts(addresses, width, may_pair)
    else:
        costs["addresses"] = sector_counts(np.where(busy, addresses * SECTOR, _IDLE))[0]
    if site.kind == "atomic":
        costs["turns"] = ((addresses[..., None] == addresses[..., None, :]) & busy[..., None]).sum(axis=3).max(axis=2)
    return costs
