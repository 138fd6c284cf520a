"""Holds an access against an array's history.

Two accesses race if they touch the same byte, come from different threads, conflict by their roles, and neither
barriers (ordering.py) nor flags (flags.py) order them. Threads may store equal values.
"""

import numpy as np

from gpt2lab.emulator.analysis.engine_reports import unfenced
from gpt2lab.emulator.analysis.flags import FlagGraph, Reach
from gpt2lab.emulator.analysis.history import (
    ACTOR,
    BLOCK_SHIFT,
    COPIER,
    THREAD,
    TIME_SHIFT,
    Event,
    History,
    global_histories,
)
from gpt2lab.emulator.analysis.ordering import Ordering
from gpt2lab.emulator.analysis.race_reports import Distance, Party, Race
from gpt2lab.emulator.analysis.racy_reads import RacyReads
from gpt2lab.emulator.faults import Findings, Site
from gpt2lab.emulator.lanes import WARP, spread
from gpt2lab.emulator.ptx.dataflow import Dataflow, Role
from gpt2lab.emulator.regions import Access, Region

_STORES = Role.WRITE, Role.VOLATILE
_ATOMICS = Role.ATOMIC, Role.BLOCK_ATOMIC
_CONFLICTS = {
    Role.READ: (*_STORES, *_ATOMICS),
    Role.POLL: (Role.WRITE,),
    Role.WRITE: tuple(Role),
    Role.VOLATILE: (Role.READ, *_STORES),
    Role.ATOMIC: (Role.READ, Role.WRITE, Role.BLOCK_ATOMIC),
    Role.BLOCK_ATOMIC: (Role.READ, Role.WRITE, *_ATOMICS),
}


class LaunchRecord:
    """What a launch's batches share. Of the global `regions`, those are watched that may be `written`.

    The launch before may use the `awaited` ones until a block has run griddepcontrol.wait.
    """

    def __init__(self, dataflow: Dataflow, regions: list[Region], written: list[Region], awaited: set[Region]) -> None:
        self.dataflow, self.awaited = dataflow, awaited
        self.histories = global_histories(regions, written)
        self.accesses: list[Access] = []  # that of time 1 comes first
        self.proxy_fenced = 0  # the time of the last proxy fence for global memory
        self.graph, self.racy_reads, self.findings = FlagGraph(), RacyReads(), Findings()


class Conflicts:
    """For one batch. Its methods take flat arrays that line up: a cell, the actor that touches it, and a stamp."""

    def __init__(self, launch: LaunchRecord, ordering: Ordering, first_block: int) -> None:
        self._launch, self._ordering, self._first_block = launch, ordering, first_block

    def check(self, history: History, event: Event) -> bool:
        """Report the event's race with an earlier access, if it has one. True if only equal values excused one."""
        if not history.has(_CONFLICTS[event.role]):
            return False
        if not self._ordering.blocks_agree:
            history.separate(event)
        cells, actors = history.cells(event)
        is_excused = False
        for role, table in history.tables(_CONFLICTS[event.role]):
            stamps = table.take(cells)
            if not stamps.any():
                continue
            if event.access.instruction.has("nc"):
                self._report(history, event, role, cells, actors, stamps, stamps != 0)
                continue
            late = (stamps != 0) & (stamps & ACTOR != actors)
            if role in _ATOMICS and event.role in _ATOMICS:
                late &= _blocks(stamps) != _blocks(actors)
            if late.any():
                late[late] = ~self.are_ordered(history, role, cells[late], actors[late], stamps[late])
            if role in _STORES and event.value is not None and late.any():
                is_excused = True
                late &= history.changed_by(event)
            if late.any():
                self._report(history, event, role, cells, actors, stamps, late)
        return is_excused

    def check_among_themselves(self, history: History, event: Event) -> None:
        """Several threads have just written one cell."""
        if event.role is Role.ATOMIC:
            return
        cells, actors = history.cells(event)
        stamps = history.latest(event.role).take(cells)
        if event.role is Role.BLOCK_ATOMIC:
            differ = _blocks(stamps) != _blocks(actors)
        elif event.value is not None:
            values = history.for_each_cell(event, event.value)
            differ = (values != values[:, np.searchsorted(actors, stamps & ACTOR & ~COPIER)]).any(axis=0)
        else:
            return
        if differ.any():
            self._report(history, event, event.role, cells, actors, stamps, differ)

    def check_proxy_fence(self, history: History, load: Event) -> None:
        """A bulk copy reads global memory. Any thread's fence will do, if it has come since the store."""
        cells, actors = history.cells(load)
        stamps = history.latest(Role.WRITE).take(cells)
        for at in np.flatnonzero(stamps >> TIME_SHIFT > self._launch.proxy_fenced)[:1]:
            store = self._launch.accesses[(stamps[at] >> TIME_SHIFT) - 1]
            if not store.instruction.has("bulk") and self._launch.findings.held is None:
                place = f"byte {cells[at] * history.cell + load.start - load.region.start} of global array"
                sites = _site(actors.item(at), load.access), _site(stamps.item(at), store)
                raise unfenced(*sites, f"{place} {load.region.name}")

    def check_against_copy(self, history: History, event: Event, copy: Event) -> None:
        history.separate(event)
        history.narrow_to(min(event.access.width, copy.access.width))
        (cells, actors), (copied, copiers) = history.cells(event), history.cells(copy)
        _, mine, theirs = np.intersect1d(cells, copied, return_indices=True)
        if mine.size:
            stamps = copiers[theirs] | (copy.time << TIME_SHIFT | COPIER)
            self._report(history, event, Role.WRITE, cells[mine], actors[mine], stamps, np.ones(mine.size, bool))

    def are_ordered(
        self, history: History, role: Role, cells: np.ndarray, actors: np.ndarray, stamps: np.ndarray
    ) -> np.ndarray:
        same_block, is_copier = _blocks(stamps) == _blocks(actors), stamps & COPIER != 0
        blocks = _blocks(actors) - self._first_block
        others = _blocks(stamps) - self._first_block, stamps & THREAD
        ordered = self._ordering.done_until(blocks, actors & THREAD, *others, is_copier) >= stamps >> TIME_SHIFT
        if (rest := ~ordered & ~is_copier).any() and self._ordering.acquired.any():
            # A read is done once its value has come, so the next block's write needs no fence after it.
            needed = Reach.KNOWN if role in (Role.READ, Role.POLL) else Reach.FENCED
            needs = np.where(same_block[rest], Reach.FENCED_FOR_BLOCK, needed)
            if role not in (Role.READ, Role.WRITE):  # a flag's own accesses take their turns at its one address
                needs[history.are_flags(cells[rest])] = Reach.SENT_LATER
            ordered[rest] = self._reach(actors[rest], stamps[rest]) >= needs
        return ordered

    def _reach(self, actors: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        threads = actors & THREAD
        at = _blocks(actors) - self._first_block, threads // WARP, threads % WARP
        acquired = spread(self._ordering.acquired, self._ordering.shape)[at]
        return self._launch.graph.reach(acquired, _blocks(stamps), stamps & THREAD, stamps >> TIME_SHIFT)

    def _report(
        self,
        history: History,
        event: Event,
        role: Role,
        cells: np.ndarray,
        actors: np.ndarray,
        stamps: np.ndarray,
        late: np.ndarray,
    ) -> None:
        """Of the pairs that are `late`, the one whose threads are furthest apart."""
        apart = (stamps & ACTOR & ~COPIER) ^ actors
        distances = late * (Distance.SAME_WARP.value + (apart >= WARP) + (apart >> BLOCK_SHIFT > 0))
        at = distances.argmax(keepdims=True)
        actor, stamp = actors[at].item(), stamps[at].item()
        earlier = self._launch.accesses[(stamp >> TIME_SHIFT) - 1]
        race = Race(
            later=Party(_site(actor, event.access), event.access, event.role),
            earlier=Party(_site(stamp, earlier), earlier, role),
            region=event.region,
            byte=cells[at].item() * history.cell % history.size + event.start - event.region.start,
            distance=Distance(distances[at].item()),
            reach=Reach(self._reach(actors[at], stamps[at]).item()),
            is_crowded=event.access.kind != "load" and event.role in _STORES and (cells == cells[at]).sum() > 1,
            has_waits=self._launch.dataflow.waits_for_other_blocks,
            is_unawaited=bool(stamp & COPIER) and stamp >> TIME_SHIFT < event.time,
        )
        if not race.may_be_harmless:
            self._launch.findings.add(race.finding())
            return
        load, writers = (earlier, actors) if role is Role.READ else (event.access, stamps & ACTOR)
        self._launch.racy_reads.note(history, cells[late], writers[late])
        self._launch.racy_reads.describe(load.instruction, race.distance, race.finding())


def _blocks(stamps: np.ndarray) -> np.ndarray:
    return (stamps & ACTOR) >> BLOCK_SHIFT


def _site(stamp: int, access: Access) -> Site:
    return Site((stamp & ACTOR) >> BLOCK_SHIFT, stamp & THREAD, access.instruction)
