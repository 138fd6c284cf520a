"""Loads that come after another block's store, and may still miss it.

A flag needs a fence on its reader's side too. Without one, a plain load of the data can give an old value that L1
has kept from an earlier load. A first load gets the new value on a card, as NVIDIA's threadFenceReduction expects.

A relaxed arrival at the cluster's barrier says only that a thread has got there. It publishes none of its stores.
"""

import numpy as np

from gpt2lab.emulator.analysis.conflicts import LaunchRecord
from gpt2lab.emulator.analysis.flags import Reach
from gpt2lab.emulator.analysis.history import ACTOR, BLOCK_SHIFT, THREAD, TIME_SHIFT, Event, History
from gpt2lab.emulator.analysis.ordering import Ordering
from gpt2lab.emulator.faults import Finding, Site
from gpt2lab.emulator.lanes import WARP, any_along, spread
from gpt2lab.emulator.ptx.dataflow import Role
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import select

_WRITES = Role.WRITE, Role.VOLATILE, Role.ATOMIC
_UNFENCED = (
    "another block has handed over by a flag. The load may give an old value, as L1 may have kept one from an "
    "earlier load. Put __threadfence() after the read of the flag, read the flag with an acquire, or load the "
    "data with __ldcg."
)
_RELAXED = (
    "another block has written, with only a relaxed arrival at the cluster's barrier since. That publishes no stores. "
    "Take .relaxed out, or put a fence before it."
)


class StaleReads:
    """For one batch. A fence counts for its whole block, as a multiprocessor has one L1."""

    def __init__(self, launch: LaunchRecord, ordering: Ordering, first_block: int) -> None:
        self._launch, self._ordering, self._first_block = launch, ordering, first_block
        self._fenced = np.zeros(ordering.shape[0], np.int32)  # of each block, the node of flags.py that it has fenced
        self._released = np.zeros(ordering.shape[0], np.int32)  # when each block last had a fence or a release
        self._has_arrived_relaxed = False

    def acquire(self, mask: np.ndarray) -> None:
        if self._ordering.acquired.any():
            np.maximum(self._fenced, (self._ordering.acquired * mask).max(axis=(1, 2)), out=self._fenced)

    def release(self, mask: np.ndarray) -> None:
        if self._ordering.cluster > 1:
            np.copyto(self._released, len(self._launch.accesses), where=any_along(mask, (1, 2))[:, 0, 0])

    def arrive_relaxed(self) -> None:
        self._has_arrived_relaxed = True

    def check(self, history: History, load: Event) -> None:
        """The load has been found to race with no write."""
        acquired, instruction = self._ordering.acquired, load.access.instruction
        is_global = load.region.space == "global"
        lacks_fence = is_global and _is_cached(instruction) and (acquired > self._fenced[:, None, None]).any()
        is_data = load.role is Role.READ and (is_global or instruction.name == "ld")  # an mbarrier is none
        if not is_data or not (lacks_fence or self._has_arrived_relaxed):
            return
        all_cells, all_actors = history.cells(load)
        for role, table in history.tables(_WRITES):
            stamps = table.take(all_cells)
            is_foreign = (stamps != 0) & (_blocks(stamps) != _blocks(all_actors))
            if not is_foreign.any():
                continue
            cells, actors, stamps = select(is_foreign, all_cells, all_actors, stamps)
            faults = {_UNFENCED: self._unfenced(history, cells, actors, stamps)} if lacks_fence else {}
            if self._has_arrived_relaxed and role is Role.WRITE:
                faults[_RELAXED] = self._unreleased(actors, stamps)
            for why, late in faults.items():
                for at in np.flatnonzero(late)[:1]:
                    byte = cells[at] * history.cell % history.size + load.start - load.region.start
                    detail = f"it reads byte {byte} of {load.region.space} array {load.region.name}, which {why}"
                    sites = (actors.item(at), instruction), (stamps.item(at), self._instruction(stamps.item(at)))
                    here, there = (Site((each & ACTOR) >> BLOCK_SHIFT, each & THREAD, where) for each, where in sites)
                    raise Finding("missing fence", detail, here, there)

    def _unfenced(self, history: History, cells: np.ndarray, actors: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        blocks, threads, graph = _blocks(actors) - self._first_block, actors & THREAD, self._launch.graph
        at, shape = (blocks, threads // WARP, threads % WARP), self._ordering.shape
        store = _blocks(stamps), stamps & THREAD, stamps >> TIME_SHIFT
        late = graph.reach(spread(self._ordering.acquired, shape)[at], *store) == Reach.FENCED
        late &= graph.reach(self._fenced[blocks], *store) < Reach.FENCED
        is_kept = np.zeros(len(cells), bool)
        for _, table in history.tables((Role.READ,)):  # any block but the writer may have run on this multiprocessor
            reads = table.take(cells)
            earlier = late & (reads != 0) & (reads < stamps) & (_blocks(reads) != _blocks(stamps))
            for time in np.unique(reads[earlier] >> TIME_SHIFT).tolist():
                is_kept |= earlier & (reads >> TIME_SHIFT == time) & _is_cached(self._instruction(time << TIME_SHIFT))
        return is_kept

    def _unreleased(self, actors: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        """A load from beyond the cluster that gets this far has a race whose value may yet be dropped."""
        is_near = _blocks(stamps) // self._ordering.cluster == _blocks(actors) // self._ordering.cluster
        released = self._released.take(_blocks(stamps) - self._first_block, mode="clip")
        blocks, others = (_blocks(each) - self._first_block for each in (actors, stamps))
        known = self._ordering.done_until(blocks, actors & THREAD, others, stamps & THREAD, ~is_near)
        return is_near & (released < stamps >> TIME_SHIFT) & (stamps >> TIME_SHIFT <= known)

    def _instruction(self, stamp: int) -> Instruction:
        return self._launch.accesses[(stamp >> TIME_SHIFT) - 1].instruction


def _is_cached(load: Instruction) -> bool:
    return not load.has("volatile", "relaxed", "acquire", "cg", "cv", "bulk")


def _blocks(stamps: np.ndarray) -> np.ndarray:
    return (stamps & ACTOR) >> BLOCK_SHIFT
