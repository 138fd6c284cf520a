"""Finds races in shared memory where warps work in teams, with mbarriers or barriers that take a count.

Such a kernel has no barriers of the whole block to cut a log at, as `_races.py` needs. Instead each cell of memory
remembers its last write, and each warp's last read. A new access must be ordered after those that it conflicts with.
"""

import numpy as np

from gpt2lab.emulator._faults import FaultError
from gpt2lab.emulator._lanes import WARP
from gpt2lab.emulator._ordering import Ordering
from gpt2lab.emulator._regions import WIDEST_ACCESS, Access, Pointer, Region, select

_CONFLICTS = {"load": ("store", "atomic"), "atomic": ("store", "load"), "store": ("store", "load", "atomic")}
_ACTOR_BITS = 11  # a stamp is a time and an actor in one number


class _History:
    """The stamps of one shared array, by kind of access. A cell is as wide as the narrowest access so far."""

    def __init__(self, region: Region, warps: int) -> None:
        self.region = region
        self.warps = warps
        self.cell = WIDEST_ACCESS
        self.tables: dict[str, np.ndarray] = {}  # a row for each cell of each block

    def cells(self, starts: np.ndarray, width: int) -> np.ndarray:
        """A row of cells for each access that starts at one of these bytes."""
        if width < self.cell:
            self.tables = {kind: table.repeat(self.cell // width, axis=0) for kind, table in self.tables.items()}
            self.cell = width
        return (starts // self.cell)[:, None] + np.arange(width // self.cell)

    def table(self, kind: str) -> np.ndarray:
        if kind not in self.tables:
            columns = 1 if kind == "store" else self.warps
            self.tables[kind] = np.zeros((self.region.data.size // self.cell, columns), np.int64)
        return self.tables[kind]


class TeamRaceDetector(Ordering):
    """Watches one batch of blocks."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__(shape)
        self.numbers = np.arange(shape[0] * self.threads).reshape(shape)
        self.histories: dict[Region, _History] = {}
        self.accesses: list[Access] = []  # that of time 1 comes first

    def record(self, access: Access, region: Region, pointer: Pointer, offset: int, value: np.ndarray | None) -> None:
        self.accesses.append(access)
        self.now += 1
        if region not in self.histories:
            self.histories[region] = _History(region, self.shape[1])
        history, kind = self.histories[region], "store" if access.kind == "copy" else access.kind
        threads, starts = select(pointer.mask, self.numbers, pointer.relative)
        starts = starts + threads // self.threads * region.data.shape[-1] + (pointer.lowest + offset - region.origin)
        cells = history.cells(starts, access.width)
        values = None if value is None else select(pointer.mask, self.numbers, value)[1]
        for other in _CONFLICTS[kind]:
            if other in history.tables:
                stamps = history.tables[other].take(cells, axis=0)
                late = self.unordered(threads[:, None, None], stamps & (1 << _ACTOR_BITS) - 1, stamps >> _ACTOR_BITS)
                if late.any() and values is not None:  # warps may reach one instruction at different times
                    present = region.data.reshape(-1).view(values.dtype)[starts // access.width]
                    times = [
                        time for time in np.unique(stamps[late] >> _ACTOR_BITS) if self.accesses[time - 1] is access
                    ]
                    late &= ~((values == present)[:, None, None] & np.isin(stamps >> _ACTOR_BITS, times))
                if late.any():
                    raise self._race(history, threads, cells, stamps, late)
        own = threads[:, None] % self.threads
        stamp = self.now << _ACTOR_BITS | own + self.threads * (access.kind == "copy")
        history.table(kind)[cells, 0 if kind == "store" else own // WARP] = stamp
        if values is not None:
            self._check_values_agree(history, threads, cells, stamp, values)

    def check(self) -> None:
        """Nothing is left to do: a race is raised as it happens."""

    def _check_values_agree(
        self, history: _History, threads: np.ndarray, cells: np.ndarray, stamp: np.ndarray, values: np.ndarray
    ) -> None:
        """Threads may store to one address in one instruction, if they store the same."""
        winners = history.tables["store"][cells[:, :1]]
        if (winners[..., 0] != stamp).any():
            actors = winners.reshape(-1) & (1 << _ACTOR_BITS) - 1
            rivals = np.searchsorted(threads, threads - threads % self.threads + actors % self.threads)
            if (differing := values != values[rivals]).any():
                raise self._race(history, threads, cells, winners, differing[:, None, None])

    def _race(
        self, history: _History, threads: np.ndarray, cells: np.ndarray, stamps: np.ndarray, late: np.ndarray
    ) -> FaultError:
        at = np.unravel_index(late.argmax(), late.shape)
        time, actor = divmod(int(stamps[at]), 1 << _ACTOR_BITS)
        region, access, earlier = history.region, self.accesses[-1], self.accesses[time - 1]
        byte = int(cells[at[:2]]) * history.cell % region.data.shape[-1] + region.origin - region.start
        mine, theirs = ("reads" if each.kind == "load" else "writes" for each in (access, earlier))
        if earlier.kind == "copy" and time < self.now:
            kind = "missing cp.async wait"
            why = "a cp.async may still be writing. Wait for its mbarrier, or for its group and then at a barrier."
        else:
            kind = "shared-memory race"
            why = f"another thread {theirs}, with no barrier or mbarrier that orders the two."
        detail = f"it {mine} byte {byte} of shared array {region.name}, which {why}"
        culprit = self.numbers == threads[at[0]]
        return FaultError(kind, detail, culprit, access.instruction, (actor % self.threads, earlier.instruction))
