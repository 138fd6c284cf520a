"""Holds Hopper's copy engine and tensor cores, which use shared memory behind the threads' backs, to their waits.

Here they finish at once. But each is an actor of its own in the clocks of ordering.py, and a thread learns that its
accesses are done only from a wait:

- A warpgroup's wgmmas are one engine, and a thread's bulk stores are one. Each finishes its groups in order.
- The bulk loads that report to one mbarrier are one engine. The end of a phase vouches for them.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from gpt2lab.emulator.analysis import engine_reports as reports
from gpt2lab.emulator.analysis.conflicts import Conflicts, LaunchRecord
from gpt2lab.emulator.analysis.history import ACTOR, BLOCK_SHIFT, COPIER, THREAD, TIME_SHIFT, Event, History
from gpt2lab.emulator.analysis.ordering import Ordering
from gpt2lab.emulator.faults import Finding, Site
from gpt2lab.emulator.lanes import EVERYONE, WARP, WARPGROUP, any_along, common_shape, compact, first_of, spread
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import Pieces, Region, select
from gpt2lab.emulator.tiles import PIECE

ENGINES = 128  # told apart in a block. Any more share their clocks, which can only hide a fault
_GROUPS_KEPT = 16
_LOADS, _COPIES = "loads", "copies"  # who has last written a piece, and who has last read it, beside each warpgroup
# A mark is an access in one number. From the lowest bit: the thread that started it and its rank, the rank and the
# actor of whoever does it, and the time.
_STARTER_RANK, _RANK, _ACTOR, _TIME = 10, 14, 18, 32


class Groups:
    """When each thread closed its latest groups, and up to which time it has waited for them."""

    def __init__(self) -> None:
        self._closed = np.zeros((1, 1, 1, _GROUPS_KEPT), np.int32)
        self.done = self._closed[..., 0]

    def close(self, mask: np.ndarray, now: int) -> None:
        later = np.roll(self._closed, 1, axis=3)
        later[..., 0] = now
        self._closed = np.where(mask[..., None], later, self._closed)

    def wait(self, mask: np.ndarray, groups_left: int) -> np.ndarray:
        times = self._closed[..., min(groups_left, _GROUPS_KEPT - 1)] * mask
        self.done = compact(np.maximum(self.done, times))
        return times


class Engine(NamedTuple):
    """For each row of some pieces: who moves them, and the rank of the block that it reports to."""

    actors: np.ndarray
    ranks: np.ndarray


class _Marks:
    """The latest access of one kind to each piece of a shared array."""

    def __init__(self, region: Region) -> None:
        self.latest = np.zeros(region.data.size // PIECE, np.int64)
        self.first, self.end = region.data.shape[-1], 0  # the bytes that any block has marks in

    def add(self, pieces: Pieces, marks: np.ndarray) -> None:
        self.latest[pieces.index] = marks
        self.first, self.end = min(self.first, pieces.first), max(self.end, pieces.end)

    def is_near(self, touch: Event | Pieces) -> bool:
        return self.first < touch.end and touch.first < self.end


class Engines:
    """For one batch."""

    def __init__(self, launch: LaunchRecord, ordering: Ordering, conflicts: Conflicts, first_block: int) -> None:
        self._launch, self._ordering, self._conflicts, self._first_block = launch, ordering, conflicts, first_block
        blocks, warps, _ = ordering.shape
        self._blocks = np.arange(blocks).reshape(-1, 1, 1)
        self._threads = np.arange(warps * WARP).reshape(1, warps, WARP)
        self._numbers: dict[Hashable, int] = {}
        self._marks: dict[Region, dict[Hashable, _Marks]] = {}
        self.wgmmas, self._stores = Groups(), Groups()
        self._warpgroups = self.actors("warpgroup", self._threads // WARPGROUP)
        self._storers = np.zeros_like(self._threads)  # the engine of each thread that has started a store
        self._writers = np.zeros_like(self._threads)  # and the one that stands for its writes to global memory
        self._fenced = np.zeros(ordering.shape, np.int32)  # up to when each thread's stores have met a proxy fence
        self._last_waits: dict[int, Instruction] = {}  # by the engine of an mbarrier
        # What each block must outlive: the latest mark in its shared memory of each actor and rank.
        self._guests = np.zeros((blocks, 2 * ordering.threads + ENGINES + 1, ordering.cluster), np.int64)
        self._has_left = np.zeros(blocks, bool)
        self._has_met_cluster = np.zeros(blocks, bool)

    @property
    def now(self) -> int:
        return len(self._launch.accesses)

    def actors(self, kind: str, keys: np.ndarray) -> np.ndarray:
        """The engines of warpgroups, of threads or of mbarriers, as actors."""
        return np.array([self.actor(kind, key) for key in keys.ravel().tolist()]).reshape(keys.shape)

    def actor(self, kind: str, key: int) -> int:
        return 2 * self._ordering.threads + self._numbers.setdefault((kind, key), len(self._numbers) % ENGINES)

    def engine_of(self, pieces: Pieces) -> Engine:
        if pieces.barriers is not None:
            addresses, owners = pieces.barriers
            return Engine(self.actors("mbarrier", addresses), owners % self._ordering.cluster)
        threads, ranks = pieces.threads[:, :1], pieces.blocks % self._ordering.cluster
        if pieces.access.instruction.name == "wgmma":
            return Engine(self._warpgroups.take(threads), ranks)
        self._storers.put(threads, actors := self.actors("thread", threads))
        return Engine(actors, ranks)

    def record(self, pieces: Pieces, history: History, copies: list[Event]) -> None:
        """An engine starts on some shared memory. `copies` are the cp.asyncs that are in flight near it."""
        self._launch.accesses.append(pieces.access)
        is_load, is_wgmma = pieces.access.kind == "load", pieces.access.instruction.name == "wgmma"
        tables = self._marks.setdefault(pieces.region, {})
        engine = self.engine_of(pieces)
        for table in self._in_the_way(pieces, is_load):
            marks = table.latest.take(pieces.index)
            # A tile's pieces have mostly been touched together, so the first of each run will do.
            runs = np.flatnonzero(np.append(True, (marks[..., 1:] != marks[..., :-1]).any(axis=(0, 1))))
            self._check(pieces, pieces.index[..., runs], pieces.blocks, pieces.threads, EVERYONE, marks[..., runs])
        self._check_against_threads(pieces, history)
        for copy in copies:
            self._check_against_copy(pieces, copy)

        marks = self._mark(pieces.blocks, pieces.threads[:, :1], engine)
        if is_wgmma:
            for actor in set(engine.actors.ravel().tolist()):
                table = tables.get(actor) or tables.setdefault(actor, _Marks(pieces.region))
                table.add(pieces, np.where(engine.actors == actor, marks, table.latest.take(pieces.index)))
            return
        kind = _COPIES if is_load else _LOADS
        (tables.get(kind) or tables.setdefault(kind, _Marks(pieces.region))).add(pieces, marks)
        self._host(pieces.blocks, pieces.owners, EVERYONE, marks)

    def check_thread(self, event: Event) -> None:
        """Threads touch shared memory themselves."""
        pointer = event.pointer
        owners = self._blocks if pointer.owners is None else pointer.owners
        for table in self._in_the_way(event, event.access.kind == "load"):
            index = (owners * event.region.data.shape[-1] + pointer.relative + event.first) // PIECE
            self._check(event, index, self._blocks, self._threads, event.mask, table.latest.take(index))
        if pointer.owners is not None:
            marks = self._mark(
                self._blocks, self._threads, Engine(self._threads, self._blocks % self._ordering.cluster)
            )
            self._host(self._blocks, owners, event.mask & (owners != self._blocks), marks)

    def fence(self, mask: np.ndarray) -> None:
        """A proxy fence carries all the stores that its thread knows of."""
        np.maximum(self._fenced, self._ordering.known_to(mask, self.now), out=self._fenced)

    def close_group(self, mask: np.ndarray, of_wgmmas: bool) -> None:
        (self.wgmmas if of_wgmmas else self._stores).close(mask, self.now)

    def wait_for_groups(self, mask: np.ndarray, groups_left: int, of_wgmmas: bool) -> None:
        groups, actors = (self.wgmmas, self._warpgroups) if of_wgmmas else (self._stores, self._storers)
        self._ordering.by_team.learn_of(actors, self._ordering.ranks, groups.wait(mask, groups_left) * (actors > 0))

    def writers_of(self, pieces: Pieces) -> Engine:
        """Of a bulk store's target. A wait with .read vouches only for its source."""
        self._writers.put(pieces.threads, actors := self.actors("writes", pieces.threads))
        return Engine(actors, pieces.blocks % self._ordering.cluster)

    def wait_for_writes(self, mask: np.ndarray, groups_left: int) -> None:
        times = self._stores.wait(mask, groups_left) * (self._writers > 0)
        self._ordering.by_team.learn_of(self._writers, self._ordering.ranks, times)

    def note_wait(self, barrier: int, instruction: Instruction) -> None:
        self._last_waits[barrier] = instruction

    def note_cluster_barrier(self, mask: np.ndarray) -> None:
        self._has_met_cluster |= any_along(mask, (1, 2))[:, 0, 0]

    def leave(self, alive: np.ndarray) -> None:
        """Some threads have ended. A block's shared memory goes with the last of them."""
        leaving = ~any_along(alive, (1, 2))[:, 0, 0] & ~self._has_left
        if not leaving.any():
            return
        self._has_left |= leaving
        late = (self._guests >> _TIME > self._ordering.by_team.pooled(EVERYONE)) & leaving[:, None, None]
        if late.any():
            owner = first_of(late, self._blocks)
            raise reports.left_too_soon(self._site(first_of(late, self._guests), owner), self._first_block + owner)

    def _in_the_way(self, touch: Event | Pieces, is_load: bool) -> Iterator[_Marks]:
        """Readers come first, as they name the cause better than the copy before them."""
        for kind, table in sorted(self._marks.get(touch.region, {}).items(), key=lambda each: each[0] == _LOADS):
            if (kind == _LOADS or not is_load) and table.is_near(touch):
                yield table

    def _mark(self, blocks: np.ndarray, threads: np.ndarray, engine: Engine) -> np.ndarray:
        starters = blocks % self._ordering.cluster << _STARTER_RANK | threads
        return self.now << _TIME | engine.actors << _ACTOR | engine.ranks << _RANK | starters

    def _site(self, mark: int, owner: int) -> Site:
        block = self._first_block + owner - owner % self._ordering.cluster + (mark >> _STARTER_RANK & 15)
        return Site(block, mark & THREAD, self._launch.accesses[(mark >> _TIME) - 1].instruction)

    def _host(self, blocks: np.ndarray, owners: np.ndarray, mask: np.ndarray, marks: np.ndarray) -> None:
        """The owners must have started, and must not leave before these accesses are done."""
        if not mask.any():
            return
        blocks, owners, marks = select(mask, blocks, owners, marks)
        is_early = (owners != blocks) & ~self._has_met_cluster[blocks]
        for late, report in (is_early, reports.not_started), (self._has_left[owners], reports.left_too_soon):
            if late.any():
                owner = first_of(late, owners)
                raise report(self._site(first_of(late, marks), owner), self._first_block + owner)
        self._guests[owners, *_doer(marks)] = marks

    def _check(
        self,
        touch: Event | Pieces,
        index: np.ndarray,
        blocks: np.ndarray,
        threads: np.ndarray,
        mask: np.ndarray,
        marks: np.ndarray,
    ) -> None:
        """These threads must know that the engines' accesses with these marks are done."""
        late = mask & (self._ordering.by_team.read(blocks, threads, *_doer(marks)) < marks >> _TIME)
        if late.any():
            block, thread, mark, piece = (first_of(late, each) for each in (blocks, threads, marks, index))
            here = Site(self._first_block + block, thread, touch.access.instruction)
            earlier = self._launch.accesses[(mark >> _TIME) - 1].kind
            raise self._clash(touch, piece, here, self._site(mark, block), earlier, mark >> _TIME)

    def _check_against_threads(self, pieces: Pieces, history: History) -> None:
        is_load = pieces.access.kind == "load"
        actors = (pieces.blocks + self._first_block << BLOCK_SHIFT | pieces.threads)[..., None]
        for role, cells, stamps in history.stamps_in(pieces, with_reads=not is_load):
            if loads := self._marks[pieces.region].get(_LOADS):  # what a copy has since replaced is out of the way
                stamps = stamps * (stamps >> TIME_SHIFT > loads.latest.take(pieces.index)[..., None] >> _TIME)
            if not stamps.any():
                continue
            shape = common_shape(actors, stamps)
            mask = spread(stamps != 0, shape)
            cells, own, stamps, index = select(mask, cells, actors, stamps, pieces.index[..., None])
            late = (stamps & ACTOR != own) & ~self._conflicts.are_ordered(history, role, cells, own, stamps)
            writers = ((stamps & ACTOR) >> BLOCK_SHIFT) - self._first_block
            # A cp.async that reports to an mbarrier has no thread to fence it.
            unfenced = (
                self._fenced.reshape(len(self._blocks), -1)[writers, stamps & THREAD] < stamps >> TIME_SHIFT
            ) & ((stamps & COPIER == 0) & (writers == (own >> BLOCK_SHIFT) - self._first_block) & is_load)
            if (wrong := late if late.any() else unfenced).any():
                actor, stamp, piece = (first_of(wrong, each) for each in (own, stamps, index))
                access = self._launch.accesses[(stamp >> TIME_SHIFT) - 1]
                here = Site(actor >> BLOCK_SHIFT, actor & THREAD, pieces.access.instruction)
                there = Site((stamp & ACTOR) >> BLOCK_SHIFT, stamp & THREAD, access.instruction)
                if wrong is unfenced:
                    raise reports.unfenced(here, there, _place(pieces.region, piece))
                raise self._clash(pieces, piece, here, there, access.kind, stamp >> TIME_SHIFT)

    def _check_against_copy(self, pieces: Pieces, copy: Event) -> None:
        index = (self._blocks * pieces.region.data.shape[-1] + copy.pointer.relative + copy.first) // PIECE
        if (late := copy.mask & np.isin(index, pieces.index)).any():
            block, piece = self._first_block + first_of(late, self._blocks), first_of(late, index)
            reader = first_of(pieces.index == piece, pieces.threads)
            there = Site(block, first_of(late, self._threads), copy.access.instruction)
            raise reports.unawaited(Site(block, reader, pieces.access.instruction), there, _place(pieces.region, piece))

    def _clash(self, touch: Event | Pieces, piece: int, here: Site, there: Site, earlier: str, time: int) -> Finding:
        """`earlier` is the kind of the access at `there`, and `time` is when it started."""
        place, loads = _place(touch.region, piece), self._marks[touch.region].get(_LOADS)
        loaded = int(loads.latest[piece]) if loads else 0
        if loaded >> _TIME == time and here.instruction.has("bulk") and touch.access.kind != "load":
            return reports.refilled(here, there, place)
        if loaded >> _TIME == time:
            return reports.not_landed(here, there, place, touch.access.kind, self._wait_for(int(_doer(loaded)[0])))
        if isinstance(touch, Pieces) and touch.access.kind != "load" and earlier == "load" and not loaded:
            barrier = int(self.engine_of(touch).actors.flat[0])  # the reader has run ahead of the very first copy
            return reports.not_landed(there, here, place, earlier, self._wait_for(barrier))
        return reports.clash(here, there, place, touch.access.kind, earlier)

    def _wait_for(self, actor: int) -> Instruction | None:
        waits = self._last_waits.items()
        return next((wait for barrier, wait in waits if self.actor("mbarrier", barrier) == actor), None)


def _doer(marks: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """The actor and the rank."""
    return np.bitwise_and(marks >> _ACTOR, (1 << _TIME - _ACTOR) - 1), np.bitwise_and(marks >> _RANK, 15)


def _place(region: Region, piece: int) -> str:
    return f"byte {piece * PIECE % region.data.shape[-1] + region.origin - region.start} of shared array {region.name}"
