"""Who has touched each cell of an array, and when.

A stamp is one access in one number: its time, and its actor, which is a block, a thread, and a bit for that thread's
copier. A cell keeps the latest stamp of each role. Where that displaces another thread's, it keeps that one too: one
from the same warp, one from another warp, and one from another block. Whichever thread comes next, if barriers leave
any earlier access unordered, they leave one of these.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from gpt2lab.emulator.lanes import WARP, spread
from gpt2lab.emulator.ptx.dataflow import Role
from gpt2lab.emulator.regions import WIDEST_ACCESS, Access, Pieces, Pointer, Region, select

COPIER = 1 << 10
THREAD = COPIER - 1
BLOCK_SHIFT, TIME_SHIFT = 11, 37
ACTOR = (1 << TIME_SHIFT) - 1
_WORD = 4  # flags are told apart down to this many bytes
_LATEST, _OTHER_LANE, _OTHER_BLOCK, _OTHER_WARP = range(4)
_UNSTAMPED_SHARED, _UNSTAMPED_GLOBAL = 1024, 16  # reads. The addresses of a global one take more memory


@dataclass(eq=False, slots=True)
class Event:
    """One instruction's access to one array."""

    access: Access
    role: Role
    region: Region
    start: int  # the address of the history's first byte
    pointer: Pointer
    mask: np.ndarray
    actors: np.ndarray  # of the whole batch
    first: int  # the lowest byte of the history that it touches
    end: int  # one past the highest
    time: int
    value: np.ndarray | None  # what a store writes

    def overlaps(self, other: "Event | Pieces") -> bool:
        return self.first < other.end and other.first < self.end


class History:
    """Of one shared array in a batch, or of one allocation of global memory in a launch.

    While all the blocks of a batch do the same in shared memory, there is one copy, and the first stands for them all.
    """

    def __init__(self, size: int, is_shared: bool, warps_kept: int = 1) -> None:
        self.size = -(-size // WIDEST_ACCESS) * WIDEST_ACCESS
        self._is_shared = is_shared
        self._warps_kept = warps_kept  # where warps wait one by one, the stamp of a single other warp is too few
        # For each word: the node of its last write as a flag, and whether a thread has read it as one.
        self.marks, self.is_flag = np.zeros(0, np.int32), np.zeros(0, bool)
        self.clear()

    def clear(self) -> None:
        self.cell = WIDEST_ACCESS  # as wide as the narrowest access so far
        self._copies = 1
        self._tables: dict[tuple[Role, int], np.ndarray] = {}
        self._unstamped: dict[Hashable, Event] = {}
        self._written: dict[tuple[int, int], None] = {}  # ranges of bytes

    def add_read(self, event: Event) -> None:
        """Most reads never have a write come near them, so they are stamped only when one does."""
        key = id(event.pointer), event.first, event.end, event.role
        self._unstamped.pop(key, None)  # the same threads have read the same bytes before, and the later read counts
        self._unstamped[key] = event
        if len(self._unstamped) > (_UNSTAMPED_SHARED if self._is_shared else _UNSTAMPED_GLOBAL):
            self._stamp_reads()

    def stamp_reads_near(self, write: Event | Pieces) -> None:
        if any(read.overlaps(write) for read in self._unstamped.values()):
            self._stamp_reads()

    def add_write(self, event: Event, copier: int, keeps_earlier: bool) -> bool:
        """True if several threads write one cell."""
        self._written[event.first, event.end] = None
        if len(self._written) > 16:
            self._written = {(min(first for first, _ in self._written), max(end for _, end in self._written)): None}
        return self._stamp(event, copier, keeps_earlier)

    def is_written_near(self, event: Event | Pieces) -> bool:
        return any(first < event.end and event.first < end for first, end in self._written)

    def has(self, roles: tuple[Role, ...]) -> bool:
        return any(role in roles for role, _ in self._tables)

    def tables(self, roles: tuple[Role, ...]) -> list[tuple[Role, np.ndarray]]:
        """Each has a stamp, or 0, for every cell."""
        return [(role, table) for (role, _), table in self._tables.items() if role in roles]

    def stamps_in(self, pieces: Pieces, with_reads: bool) -> Iterator[tuple[Role, np.ndarray, np.ndarray]]:
        """For each table of a shared array: its role, and along a fourth axis each piece's cells and their stamps."""
        roles = set(Role) - {Role.READ, Role.POLL} if self.is_written_near(pieces) else set()
        if with_reads:
            self.stamp_reads_near(pieces)
            roles |= {Role.READ, Role.POLL}
        if tables := self.tables(tuple(roles)):
            count, is_separate = WIDEST_ACCESS // self.cell, self._copies > 1
            index = pieces.index if is_separate else pieces.index % (self.size // WIDEST_ACCESS)
            cells = index[..., None] * count + np.arange(count)
            for role, table in tables:
                if (stamps := table.take(cells)).any():
                    blocks = 0 if is_separate else (pieces.owners[..., None] << BLOCK_SHIFT) * (stamps != 0)
                    yield role, cells, stamps + blocks

    def latest(self, role: Role) -> np.ndarray:
        return self._table(role, _LATEST)

    def narrow_to(self, width: int) -> None:
        if width < self.cell:
            self._tables = {key: table.repeat(self.cell // width) for key, table in self._tables.items()}
            self.cell = width

    def separate(self, event: Event) -> None:
        """Give each block of the event's batch its own copy of shared memory."""
        if self._is_shared and self._copies < len(event.actors):
            self._copies = len(event.actors)
            numbers = np.arange(self._copies)[:, None] << BLOCK_SHIFT
            self._tables = {key: (table + numbers * (table != 0)).reshape(-1) for key, table in self._tables.items()}

    def cells(self, event: Event) -> tuple[np.ndarray, np.ndarray]:
        """Every cell that the event touches, and beside each the actor that touches it."""
        self.narrow_to(event.access.width)
        if len(event.mask) > 1 or len(event.pointer.relative) > 1:
            self.separate(event)
        cells, actors = self._pattern(event, self._copies, self.cell)
        return cells + event.first // self.cell, actors

    def for_each_cell(self, event: Event, value: np.ndarray) -> np.ndarray:
        """A value of the threads, lined up with `cells`. It has a row for each block that the first stands for."""
        rows = len(event.actors) // self._copies if self._is_shared else 1
        chosen = spread(value, event.actors.shape)[spread(event.mask, event.actors.shape)]
        return chosen.reshape(rows, -1).repeat(event.access.width // self.cell, axis=1)

    def changed_by(self, store: Event) -> np.ndarray:
        """For each of `cells`, whether its thread is about to write another value than is there."""
        offset = store.first + store.start - store.pointer.lowest
        present = store.pointer.read(store.region, offset, store.access)
        return np.asarray(self.for_each_cell(store, present != store.value).any(axis=0))

    def flag_words(self, event: Event) -> tuple[np.ndarray, np.ndarray]:
        """Like `cells`, for `marks` and `is_flag`."""
        copies = len(event.actors) if self._is_shared else 1
        if not self.marks.size:
            self.marks = np.zeros(copies * self.size // _WORD, np.int32)
            self.is_flag = np.zeros(self.marks.size, bool)
        width = min(event.access.width, _WORD)
        cells, actors = self._pattern(event, copies, width)
        return (cells * width + event.first) // _WORD, actors

    def are_flags(self, cells: np.ndarray) -> np.ndarray:
        return self.is_flag[cells * self.cell // _WORD] if self.is_flag.size else np.zeros(len(cells), bool)

    def _pattern(self, event: Event, copies: int, cell: int) -> tuple[np.ndarray, np.ndarray]:
        """The cells counted from the event's first. A loop asks for the same again, at other offsets."""
        key, memo = (self, copies, cell, event.access.width), event.pointer.memo
        if event.mask is not event.pointer.mask or key not in memo:
            starts, actors = event.pointer.elements(cell), event.actors
            if self._is_shared:
                owners = np.arange(copies).reshape(-1, 1, 1) if event.pointer.owners is None else event.pointer.owners
                starts, actors = starts + owners * (self.size // cell), actors[:copies]
            starts, actors = select(event.mask, starts, actors)
            if (count := event.access.width // cell) > 1:
                starts, actors = (starts[:, None] + np.arange(count)).reshape(-1), actors.repeat(count)
            if event.mask is not event.pointer.mask:
                return starts, actors
            memo[key] = starts, actors
        return memo[key]

    def _stamp_reads(self) -> None:
        for read in self._unstamped.values():
            self._stamp(read, 0, keeps_earlier=True)
        self._unstamped.clear()

    def _stamp(self, event: Event, copier: int, keeps_earlier: bool) -> bool:
        cells, actors = self.cells(event)
        table, stamps = self.latest(event.role), actors | (event.time << TIME_SHIFT | copier)
        earlier = table.take(cells) if keeps_earlier else None
        table[cells] = stamps
        latest = table.take(cells)
        if earlier is not None and earlier.any():
            self._keep(event.role, cells, earlier, (earlier ^ latest) & ACTOR * (earlier != 0))
        return self._keep(event.role, cells, stamps, stamps ^ latest)

    def _keep(self, role: Role, cells: np.ndarray, stamps: np.ndarray, apart: np.ndarray) -> bool:
        """`apart` has the bits in which each stamp's actor differs from the one that displaced it. True if any does."""
        if not apart.any():
            return False
        displaced = apart != 0
        cells, stamps, apart = cells[displaced], stamps[displaced], apart[displaced]
        warps = _OTHER_WARP + (stamps & THREAD) // WARP % self._warps_kept if self._warps_kept > 1 else _OTHER_WARP
        columns = np.where(apart >> BLOCK_SHIFT, _OTHER_BLOCK, np.where(apart < WARP, _OTHER_LANE, warps))
        for column in np.flatnonzero(np.bincount(columns)).tolist():
            chosen = columns == column
            self._table(role, column)[cells[chosen]] = stamps[chosen]
        return True

    def _table(self, role: Role, column: int) -> np.ndarray:
        if (role, column) not in self._tables:
            self._tables[role, column] = np.zeros(self._copies * self.size // self.cell, np.int64)
        return self._tables[role, column]


def actors_of(blocks: range, warps: int) -> np.ndarray:
    """Of each thread of a batch."""
    return np.array(blocks).reshape(-1, 1, 1) << BLOCK_SHIFT | np.arange(warps * WARP).reshape(1, warps, WARP)


def global_histories(regions: list[Region], written: list[Region]) -> dict[Region, tuple[History, int]]:
    """For each array that may be written, or overlaps one: its history, and the address at which that starts."""
    groups: list[list[Region]] = []
    end = 0
    for region in sorted((each for each in regions if each.space == "global"), key=_host_address):
        if _host_address(region) >= end:
            groups.append([])
        groups[-1].append(region)
        end = max(end, _host_address(region) + region.size)
    histories: dict[Region, tuple[History, int]] = {}
    for group in groups:
        if any(region in written for region in group):
            first = _host_address(group[0]) - group[0].start % WIDEST_ACCESS
            history = History(max(_host_address(each) + each.size for each in group) - first + WIDEST_ACCESS, False)
            histories |= {each: (history, each.start - _host_address(each) + first) for each in group}
    return histories


def _host_address(region: Region) -> int:
    return region.data.ctypes.data
