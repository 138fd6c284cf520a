"""Global memory that a copy may still be reading or writing.

In an array's history a copy is an access of the thread that starts it. That orders too much: the copy goes on behind
its thread's back, until a wait covers it.
"""

from dataclasses import dataclass

import numpy as np

from gpt2lab.emulator.analysis.conflicts import LaunchRecord
from gpt2lab.emulator.analysis.history import ACTOR, BLOCK_SHIFT, THREAD, TIME_SHIFT, Event, History
from gpt2lab.emulator.analysis.ordering import Ordering
from gpt2lab.emulator.faults import Finding, Site
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import select

_WORD = 4
_NEVER = np.iinfo(np.int32).max
_DOER_SHIFT, _DUE_SHIFT = 4, 32


@dataclass
class _Copies:
    """For each word of an array, the latest copy that reads it, or the latest that writes it."""

    stamps: np.ndarray  # of its start
    # From the lowest bit: a rank and an actor, and the time that a thread's clock must have for them. 0 is no copy.
    dues: np.ndarray
    first: int  # the bytes that have any
    end: int


class InFlight:
    """For one batch. `storing` gathers the launch's batches that have bulk stores, if the kernel reads flags."""

    def __init__(self, launch: LaunchRecord, ordering: Ordering, first_block: int, storing: list["InFlight"]) -> None:
        self._storing = storing
        self._launch, self._ordering, self._first_block = launch, ordering, first_block
        self._copies: dict[tuple[History, bool], _Copies] = {}  # by whether they write

    def note(self, history: History, copy: Event, doers: np.ndarray, ranks: np.ndarray, due: int = _NEVER) -> None:
        """The copy is done for a thread that knows of these actors up to the time `due`."""
        if copy.access.width % _WORD or copy.access.unread % _WORD:  # a ragged edge shares its word with a neighbour
            return
        key = history, copy.access.kind != "load"
        if key not in self._copies:
            stamps, dues = np.zeros((2, history.size // _WORD), np.int64)
            self._copies[key] = _Copies(stamps, dues, copy.first, copy.end)
            if key[1] and self._launch.dataflow.acquiring and self not in self._storing:
                self._storing.append(self)
        copies = self._copies[key]
        words, actors, dues = _words(copy, np.int64(due) << _DUE_SHIFT | doers << _DOER_SHIFT | ranks)
        copies.stamps[words], copies.dues[words] = actors | copy.time << TIME_SHIFT, dues
        copies.first, copies.end = min(copies.first, copy.first), max(copies.end, copy.end)

    def check(self, history: History, event: Event) -> None:
        """Stores are held against all copies, and loads against those that write."""
        is_load = event.access.kind == "load"
        if not is_load:
            self._check(history, event, self, writes=False)
        if is_load or not event.access.instruction.has("bulk"):  # two tiles may overlap, with equal values
            for batch in self._storing if self._storing and self._ordering.acquired.any() else (self,):
                self._check(history, event, batch, writes=True)

    def _check(self, history: History, event: Event, batch: "InFlight", writes: bool) -> None:
        copies = batch._copies.get((history, writes))
        if copies is None or event.end <= copies.first or copies.end <= event.first:
            return
        words, actors, acquired = _words(event, self._ordering.acquired)
        if not (dues := copies.dues.take(words)).any():
            return
        stamps = copies.stamps.take(words)
        # Clocks end at the cluster. Beyond it, a flag vouches for a store only if its starter has waited for it.
        clusters = [((each & ACTOR) >> BLOCK_SHIFT) // self._ordering.cluster for each in (actors, stamps)]
        is_near = clusters[0] == clusters[1]
        askers, matters = np.where(is_near, actors, stamps & ACTOR), (dues != 0) & (is_near | (acquired > 0) & writes)
        words, actors, stamps, dues, askers = select(matters, words, actors, stamps, dues, askers)
        doers, ranks = divmod(dues % (1 << _DUE_SHIFT), 1 << _DOER_SHIFT)
        known = batch._ordering.by_team.read(
            (askers >> BLOCK_SHIFT) - batch._first_block, askers & THREAD, doers, ranks
        )
        for at in np.flatnonzero(known < dues >> _DUE_SHIFT):
            copy = self._launch.accesses[(stamps[at] >> TIME_SHIFT) - 1]
            if copy.kind != "atomic" or event.access.kind != "atomic":
                here = _site(actors.item(at), event.access.instruction)
                raise _finding(event, words.item(at), here, _site(stamps.item(at), copy.instruction), writes)


def _words(event: Event, *values: np.ndarray) -> list[np.ndarray]:
    """Each word that the event touches, with its actor and these values of the actor."""
    starts, *others = select(event.mask, event.pointer.relative + event.first, event.actors, *values)
    count = -(-(event.access.width - event.access.unread) // _WORD)
    return [(starts[:, None] // _WORD + np.arange(count)).ravel(), *(each.repeat(count) for each in others)]


def _site(stamp: int, instruction: Instruction) -> Site:
    return Site((stamp & ACTOR) >> BLOCK_SHIFT, stamp & THREAD, instruction)


def _finding(event: Event, word: int, here: Site, copy: Site, writes: bool) -> Finding:
    name = "bulk copy" if copy.instruction.has("bulk") else "cp.async"
    byte, verb = word * _WORD + event.start - event.region.start, "reads" if event.access.kind == "load" else "writes"
    detail = f"it {verb} byte {byte} of global array {event.region.name}, which a {name} may still be "
    if writes:
        detail += "writing. Its thread must commit the group and wait with cp.async.bulk.wait_group, without .read."
    else:
        detail += "reading. First wait until that copy has landed."
    return Finding(f"missing {name} wait", detail, here, copy)
