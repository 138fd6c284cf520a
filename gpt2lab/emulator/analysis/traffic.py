"""Counts global sectors and shared wavefronts by the rules of the hardware, and reports them as plain data."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, fields

import numpy as np

from gpt2lab.emulator.lanes import WARP, by_lane, spread
from gpt2lab.emulator.ptx.syntax import Instruction, Location
from gpt2lab.emulator.regions import Access, Pieces, Pointer, Region
from gpt2lab.emulator.tiles import PIECE, MappedArray


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Sectors are 32 bytes of global memory. A wavefront is one pass over the 32 banks of shared memory."""

    global_load_sectors: int = 0
    global_store_sectors: int = 0
    shared_load_wavefronts: int = 0
    shared_store_wavefronts: int = 0
    bank_conflicts: int = 0  # the wavefronts, of loads and of stores, that a better layout would save
    global_atomic_sectors: int = 0  # each is read and written, in L2
    atomics: int = 0  # one for each thread's, in global or shared memory
    bulk_load_bytes: int = 0  # that the copy engine reads from global memory. A multicast reads them once
    bulk_store_bytes: int = 0  # that it writes there, or adds to what is there


@dataclass(frozen=True)
class LineCounts(Totals):
    """The traffic of one source line."""

    file: str
    line: int


@dataclass(frozen=True)
class Trace:
    """Which warp's accesses to record, and at most how many. `file` and `line` narrow them to one place."""

    block: tuple[int, int, int] = (0, 0, 0)
    warp: int = 0
    file: str | None = None
    line: int | None = None
    limit: int = 256


@dataclass(frozen=True)
class WarpAccess:
    """One memory instruction of one warp. The tuples have an item a lane, None for a lane that sat it out."""

    file: str
    line: int
    instruction: str  # the PTX opcode
    space: str  # "global" or "shared"
    kind: str  # "load" or "store"
    array: str
    width: int  # bytes a lane, after ptxas has merged neighbours
    offsets: tuple[int | None, ...]  # bytes from the start of the array
    units: tuple[int | None, ...]  # global: the sector, from the array's first; shared: the bank of the first word
    cost: int  # sectors or wavefronts
    bank_conflicts: int


@dataclass(frozen=True)
class TileCopy:
    """One tile that the copy engine has moved by a tensor map."""

    file: str
    line: int
    kind: str  # "load" or "store", of global memory
    array: str  # the global one
    box: tuple[int, ...]
    swizzle: int  # bytes, or 0 for none
    banks: tuple[tuple[int, ...], ...]  # for each row of the tile, the first bank of each 16 bytes in shared memory


@dataclass(frozen=True)
class Counts(Totals):
    """The traffic of a launch, or with `+` of several."""

    lines: tuple[LineCounts, ...] = ()  # sorted by file and line
    accesses: tuple[WarpAccess, ...] = ()  # what a Trace asked for, in the order it ran
    tiles: tuple[TileCopy, ...] = ()  # the same, from all the warps of its block

    def __add__(self, other: "Counts") -> "Counts":
        places: dict[tuple[str, int], list[Totals]] = {}
        for counts in self.lines + other.lines:
            places.setdefault((counts.file, counts.line), []).append(counts)
        lines = tuple(LineCounts(file, line, **_sums(places[file, line])) for file, line in sorted(places))
        return Counts(lines, self.accesses + other.accesses, self.tiles + other.tiles, **_sums([self, other]))


def _sums(parts: list[Totals]) -> dict[str, int]:
    return {field.name: sum(getattr(part, field.name) for part in parts) for field in fields(Totals)}


SECTOR = 32  # bytes
BANKS = 32
WORD = 4  # bytes a bank
_COUNTED = {"global": ("load", "store", "atomic"), "shared": ("load", "store")}
_IDLE = -1  # stands for the address of a lane that takes no part
_NOWHERE = Location("", 0)


class TrafficCounter:
    """Adds up one launch. `traced_block` is the number of the block that `trace` names."""

    def __init__(self, warps: int, trace: Trace | None, traced_block: int) -> None:
        self.warps = warps
        self.trace = trace
        self.traced_block = traced_block
        self.lines: defaultdict[Location, Counter[str]] = defaultdict(Counter)
        self.accesses: list[WarpAccess] = []
        self.tiles: list[TileCopy] = []

    def record(self, access: Access, region: Region, pointer: Pointer, offset: int, blocks: range) -> None:
        shift, width = access.instruction.merged or (0, access.width)
        if access.kind == "atomic":
            threads = int(spread(pointer.mask, (len(blocks), self.warps, WARP)).sum())
            self.lines[_location(access.instruction)]["atomics"] += threads
        if access.kind not in _COUNTED.get(region.space, ()) or width == 0:
            return
        lowest = pointer.lowest + offset + shift
        may_pair = access.kind == "load" and access.instruction.name != "ldmatrix"
        # Moving every address by whole sectors, or by whole words, changes no count.
        phase = lowest % (SECTOR if region.space == "global" else WORD)
        key = "traffic", phase, width, may_pair
        if key not in pointer.memo:
            addresses = by_lane(np.where(pointer.mask, pointer.relative + phase, _IDLE))
            costs = (
                sector_counts(addresses) if region.space == "global" else wavefront_counts(addresses, width, may_pair)
            )
            repeats = len(blocks) * self.warps // math.prod(addresses.shape[:2])
            pointer.memo[key] = costs, *(int(cost.sum()) * repeats for cost in costs)
        costs, total, conflicts = pointer.memo[key]
        line = self.lines[_location(access.instruction)]
        line[f"{region.space}_{access.kind}_{'sectors' if region.space == 'global' else 'wavefronts'}"] += total
        line["bank_conflicts"] += conflicts
        is_traced = self.traced_block in blocks and access.kind != "atomic"
        if self.trace and is_traced and _is_wanted(self.trace, access.instruction, len(self.accesses)):
            warp, shape = (blocks.index(self.traced_block), self.trace.warp), (len(blocks), self.warps, WARP)
            busy = spread(pointer.mask, shape)[warp]
            if busy.any():
                addresses = spread(pointer.relative, shape)[warp] + lowest
                cost, conflicts = (int(spread(each, shape[:2])[warp]) for each in costs)
                self.accesses.append(_warp_access(access, region, width, addresses, busy, cost, conflicts))

    def record_copy(self, pieces: Pieces, blocks: range) -> None:
        """The copy engine moves these pieces of global memory."""
        access, pointer = pieces.access, pieces.pointer
        moved = int(spread(pointer.mask, pointer.relative.shape).sum()) * access.width
        self.lines[_location(access.instruction)][f"bulk_{'load' if access.kind == 'load' else 'store'}_bytes"] += moved

    def record_tile(self, source: Pieces, target: Pieces, mapped: MappedArray, blocks: range) -> None:
        is_load, instruction = source.region.space == "global", source.access.instruction
        outer, tile = (source, target) if is_load else (target, source)
        for row in np.flatnonzero(tile.owners + blocks.start == self.traced_block):
            if self.trace and _is_wanted(self.trace, instruction, len(self.tiles)):
                banks = (tile.pointer.relative[row] + tile.pointer.lowest) // WORD % BANKS
                rows = tuple(map(tuple, banks.reshape(math.prod(mapped.box[:-1]), -1).tolist()))
                place, kind = _location(instruction), "load" if is_load else "store"
                swizzle = mapped.swizzle * (mapped.swizzle > PIECE)
                self.tiles.append(TileCopy(place.file, place.line, kind, outer.region.name, mapped.box, swizzle, rows))

    def counts(self) -> Counts:
        places = sorted(self.lines, key=lambda place: (place.file, place.line))
        lines = tuple(LineCounts(place.file, place.line, **self.lines[place]) for place in places)
        return Counts(lines, tuple(self.accesses), tuple(self.tiles), **sum(self.lines.values(), Counter[str]()))


def _is_wanted(trace: Trace, instruction: Instruction, taken: int) -> bool:
    return taken < trace.limit and any(
        trace.file in (None, location.file) and trace.line in (None, location.line)
        for location in instruction.locations or [_NOWHERE]
    )


def _location(instruction: Instruction) -> Location:
    return instruction.locations[0] if instruction.locations else _NOWHERE


def _warp_access(
    access: Access, region: Region, width: int, addresses: np.ndarray, busy: np.ndarray, cost: int, conflicts: int
) -> WarpAccess:
    def lanes(values: np.ndarray) -> tuple[int | None, ...]:
        return tuple(int(value) if is_busy else None for value, is_busy in zip(values, busy, strict=True))

    units = addresses // SECTOR - region.start // SECTOR if region.space == "global" else addresses // WORD % BANKS
    location = _location(access.instruction)
    return WarpAccess(
        file=location.file,
        line=location.line,
        instruction=access.instruction.opcode,
        space=region.space,
        kind=access.kind,
        array=region.name,
        width=width,
        offsets=lanes(addresses - region.start),
        units=lanes(units),
        cost=cost,
        bank_conflicts=conflicts,
    )


def _distinct(units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort along the last axis, and mark the first of each value. Idle lanes are not marked."""
    units = np.sort(units, axis=-1)
    first = units != _IDLE
    first[..., 1:] &= units[..., 1:] != units[..., :-1]
    return units, first


def sector_counts(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each warp, the number of different sectors that it touches, and no conflicts."""
    sectors = _distinct(addresses // SECTOR)[1].sum(axis=-1)
    return sectors, np.zeros_like(sectors)


def wavefront_counts(addresses: np.ndarray, width: int, may_pair: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each warp, its wavefronts and how many of them are conflicts.

    A wavefront carries 128 bytes, so 8-byte accesses are served by half-warps and 16-byte ones by quarter-warps. A
    load is served in groups twice as large if its lanes ask in pairs: each for the same address as lane ^ 1, or each
    for the same as lane ^ 2.
    """
    width = max(width, WORD)
    lanes = BANKS * WORD // width
    units = addresses // width
    wavefronts, least = _serve(units, lanes, lanes)
    if may_pair and lanes < WARP:
        paired = np.zeros(wavefronts.shape, bool)
        for distance in (1, 2):
            partners = units[..., np.arange(WARP) ^ distance]
            paired |= ((units == partners) | (units == _IDLE) | (partners == _IDLE)).all(axis=-1)
        if paired.any():
            wavefronts, least = np.where(paired, _serve(units, 2 * lanes, lanes), (wavefronts, least))
    return wavefronts, wavefronts - least


def _serve(units: np.ndarray, lanes: int, banks: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group of lanes takes as many wavefronts as its busiest bank has different units. Also counts the groups."""
    groups, first = _distinct(units.reshape(-1, lanes))
    bins = groups % banks + np.arange(len(groups))[:, None] * banks
    depth = np.bincount(bins[first], minlength=len(groups) * banks).reshape(*units.shape[:2], -1, banks).max(axis=-1)
    return depth.sum(axis=-1), np.count_nonzero(depth, axis=-1)
