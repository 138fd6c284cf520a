"""Finds races in shared and in global memory.

The emulator runs threads in step, so a missing barrier or fence would seldom change a result. Races are therefore
found from the accesses. This module follows a batch's accesses, barriers and fences, and keeps each array's history.
conflicts.py holds every new access against that history.
"""

from dataclasses import replace

import numpy as np

from gpt2lab.emulator.analysis.conflicts import Conflicts, LaunchRecord
from gpt2lab.emulator.analysis.engines import ENGINES, Engines
from gpt2lab.emulator.analysis.flags import Flags
from gpt2lab.emulator.analysis.history import BLOCK_SHIFT, COPIER, THREAD, Event, History, actors_of
from gpt2lab.emulator.analysis.in_flight import InFlight
from gpt2lab.emulator.analysis.ordering import Ordering
from gpt2lab.emulator.analysis.stale_reads import StaleReads
from gpt2lab.emulator.faults import Finding, Site
from gpt2lab.emulator.lanes import EVERYONE, WARP, any_along, compact, first_of, spread, uniform
from gpt2lab.emulator.ptx.dataflow import Role
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import RESERVED_SHARED, Access, Pieces, Pointer, Region

_NOBODY = uniform(0, np.int64)


class CopiesInFlight:
    def __init__(self) -> None:
        self._commits = uniform(0, np.int32)  # how many groups each thread has closed
        self._copies: list[tuple[Event, np.ndarray]] = []  # each with the number of its group

    def start(self, copy: Event) -> None:
        self._copies.append((copy, self._commits))

    def commit(self, mask: np.ndarray) -> None:
        self._commits = compact(self._commits + mask)

    def near(self, event: Event | Pieces) -> list[Event]:
        return [copy for copy, _ in self._copies if copy.region is event.region and copy.overlaps(event)]

    def wait(self, mask: np.ndarray, groups_left: int) -> list[Event]:
        """These threads' copies land, but for those of their latest `groups_left` groups."""
        return self._take(mask, self._commits - groups_left)

    def hand_over(self, mask: np.ndarray) -> list[Event]:
        """All of these threads' copies are left to an mbarrier."""
        return self._take(mask, self._commits + 1)

    def _take(self, mask: np.ndarray, groups: np.ndarray) -> list[Event]:
        copies, self._copies = self._copies, []
        taken = []
        for copy, group in copies:
            ending = mask & (group < groups)
            taken += _among(copy, ending)
            self._copies += [(rest, group) for rest in _among(copy, ~ending)]
        return taken


def _among(copy: Event, mask: np.ndarray) -> list[Event]:
    """The copy, cut down to the threads in the mask, if any of them is part of it."""
    if mask.all():
        return [copy]
    kept = copy.mask & mask
    return [replace(copy, mask=compact(kept))] if kept.any() else []


class RaceDetector:
    """Watches one batch of blocks. With `has_teams`, only some of a block's warps meet at its barriers.

    With `has_engines`, the kernel has bulk copies, wgmmas or clusters.
    """

    def __init__(
        self,
        launch: LaunchRecord,
        blocks: range,
        warps: int,
        has_teams: bool,
        has_engines: bool,
        cluster: int,
        storing: list[InFlight],
    ) -> None:
        self._launch, self._first_block, self._has_teams = launch, blocks.start, has_teams
        self._ordering = Ordering((len(blocks), warps, WARP), cluster, ENGINES * has_engines)
        self._flags = Flags(launch.graph, self._ordering, blocks.start) if launch.dataflow.acquiring else None
        self._conflicts = Conflicts(launch, self._ordering, blocks.start)
        self.engines = Engines(launch, self._ordering, self._conflicts, blocks.start) if has_engines else None
        self._copies = CopiesInFlight()  # the writes of cp.async, and its reads of arrays that may be written
        self._in_flight = InFlight(launch, self._ordering, blocks.start, storing)
        self._bulk_source: tuple[History, Event] | None = None  # of the copy that is starting
        self._stale_reads = StaleReads(launch, self._ordering, blocks.start)
        self._shared: dict[Region, tuple[History, int]] = {}
        self._actors = actors_of(blocks, warps)
        self._is_early = np.ones((len(blocks), 1, 1), bool)  # none of the block's threads has run griddepcontrol.wait

    @property
    def _now(self) -> int:
        return len(self._launch.accesses)

    def record(self, access: Access, region: Region, pointer: Pointer, offset: int, value: np.ndarray | None) -> None:
        """Called before the access takes effect. `value` is what a store is about to write."""
        if region in self._launch.awaited:
            self._check_not_early(access, region, self._actors, pointer.mask)
        history, start = self._history_of(region)
        if history is None or access.instruction in self._launch.dataflow.unused_loads:
            return
        special = self._launch.dataflow.roles.get(access.instruction)
        if region.name == RESERVED_SHARED and not special:  # the library's own data. Its flags order the user's
            return
        self._launch.accesses.append(access)
        role = special or (Role.READ if access.kind == "load" else Role.WRITE)
        first = pointer.lowest + offset - start
        end = first + pointer.span + access.width
        event = Event(access, role, region, start, pointer, pointer.mask, self._actors, first, end, self._now, value)
        if self.engines and region.space == "shared":
            self.engines.check_thread(event)
        if region.space == "global":
            self._in_flight.check(history, event)
        if access.kind == "copy":
            self._copies.start(event)
        elif region.space == "global":
            if access.instruction.name == "cp":
                self._copies.start(event)
                self._in_flight.note(history, event, _NOBODY, _NOBODY)
        else:
            for copy in self._copies.near(event):
                self._conflicts.check_against_copy(history, event, copy)
        if special and self._flags:
            self._use_flag(self._flags, history, event)
        if access.kind != "load":
            self._write(history, event)
            return
        if history.is_written_near(event):
            self._conflicts.check(history, event)
            self._stale_reads.check(history, event)
        history.add_read(event)

    def record_pieces(self, pieces: Pieces, values: np.ndarray | None) -> None:
        """In global memory, a bulk copy counts as an access of the thread that starts it."""
        access, region, pointer = pieces.access, pieces.region, pieces.pointer
        if region in self._launch.awaited:
            starters = pieces.blocks + self._first_block << BLOCK_SHIFT | pieces.threads
            self._check_not_early(access, region, starters, EVERYONE)
        history, start = self._history_of(region)
        source, self._bulk_source = self._bulk_source, None
        if history is None or self.engines is None:
            return
        if region.space == "shared":
            self.engines.record(pieces, history, self._copies.near(pieces))
            if source and len(source[1].actors) == len(pieces.blocks):  # but for a multicast that differs by block
                self._in_flight.note(*source, *self.engines.engine_of(pieces), self._now)
            return
        self._launch.accesses.append(access)
        role = {"load": Role.READ, "store": Role.WRITE, "atomic": Role.ATOMIC}[access.kind]
        actors = spread(pieces.blocks + self._first_block << BLOCK_SHIFT | pieces.threads, pointer.relative.shape)
        first, end = pointer.lowest - start, pointer.lowest - start + pointer.span + access.width
        event = Event(access, role, region, start, pointer, pointer.mask, actors, first, end, self._now, values)
        self._in_flight.check(history, event)
        if role is not Role.READ:
            self._write(history, event)
            self._in_flight.note(history, event, *self.engines.writers_of(pieces), self._now)
            return
        self._bulk_source = history, event
        if history.is_written_near(event):
            self._conflicts.check(history, event)
            self._conflicts.check_proxy_fence(history, event)
        history.add_read(event)

    def block_barrier(self, blocks: np.ndarray) -> None:
        self._ordering.block_barrier(blocks, self._now)
        if not self._has_teams and blocks.all():  # in shared memory, nothing before it can race with anything after it
            for history, _ in self._shared.values():
                history.clear()

    def warp_barrier(self, mask: np.ndarray, members: np.ndarray) -> None:
        self._ordering.warp_barrier(mask, members, self._now)

    def exchange(self, mask: np.ndarray) -> None:
        """A shuffle or a vote orders no memory. But it is how one lane tells the others that a flag is set."""
        if self._flags:
            self._ordering.pool_flags(mask, (2,))

    def arrive_at_counted_barrier(self, number: int, mask: np.ndarray) -> None:
        self._ordering.arrive(("counted", number), mask, self._now)

    def pass_counted_barrier(self, number: int, mask: np.ndarray) -> None:
        self._ordering.pass_counted_barrier(("counted", number), mask)

    def arrive(self, instruction: Instruction, barrier: int, mask: np.ndarray, rank: int | None = None) -> None:
        """At an mbarrier of the threads' own block, or of the block of that rank."""
        engine = self.engines.actor("mbarrier", barrier) if self.engines and instruction.has("bulk") else None
        if for_copies := instruction.name == "cp" and engine is None:
            self._land(self._copies.hand_over(mask), COPIER)
        self._ordering.arrive(barrier, mask, self._now, for_copies, rank, engine)
        if rank is not None:
            self._stale_reads.release(mask)

    def end_phase(self, barrier: int, blocks: np.ndarray) -> None:
        self._ordering.end_phase(barrier, blocks)

    def pass_wait(self, instruction: Instruction, barrier: int, mask: np.ndarray) -> None:
        self._ordering.pass_wait(barrier, mask)
        if self.engines:
            self.engines.note_wait(barrier, instruction)

    def arrive_in_cluster(self, mask: np.ndarray, is_relaxed: bool) -> None:
        if is_relaxed:
            self._stale_reads.arrive_relaxed()
        else:
            self._stale_reads.release(mask)
        self._ordering.arrive_in_cluster(mask, self._now)

    def pass_cluster_barrier(self, mask: np.ndarray) -> None:
        self._ordering.pass_cluster_barrier(mask)
        self._stale_reads.acquire(mask)
        if self.engines:
            self.engines.note_cluster_barrier(mask)

    def proxy_fence(self, mask: np.ndarray, space: str | None) -> None:
        if self.engines and space != "global":
            self.engines.fence(mask)
        if space != "shared":
            self._launch.proxy_fenced = self._now

    def leave(self, alive: np.ndarray) -> None:
        if self.engines:
            self.engines.leave(alive)

    def fence(self, mask: np.ndarray, instruction: Instruction) -> None:
        """Also that of an access which releases."""
        whole_gpu = not instruction.has("cta")
        if whole_gpu and not instruction.has("release"):
            self._stale_reads.acquire(mask)
        if whole_gpu and not instruction.has("acquire"):
            self._stale_reads.release(mask)
        if self._flags and not instruction.has("acquire"):
            self._flags.fence(mask, self._now, whole_gpu)

    def commit_copies(self, mask: np.ndarray) -> None:
        self._copies.commit(mask)

    def wait_for_copies(self, mask: np.ndarray, groups_left: int) -> None:
        self._land(self._copies.wait(mask, groups_left), 0)

    def wait_for_previous_launch(self, mask: np.ndarray) -> None:
        self._is_early &= ~any_along(mask, (1, 2))

    def _check_not_early(self, access: Access, region: Region, actors: np.ndarray, mask: np.ndarray) -> None:
        if (early := mask & self._is_early.take((actors >> BLOCK_SHIFT) - self._first_block)).any():
            detail = (
                f"it uses global array {region.name}, which the kernel before may still be using. A kernel with a "
                "griddepcontrol.wait starts early, so read only weights before that wait."
            )
            actor = first_of(early, actors)
            raise Finding(
                "missing griddepcontrol wait", detail, Site(actor >> BLOCK_SHIFT, actor & THREAD, access.instruction)
            )

    def _history_of(self, region: Region) -> tuple[History | None, int]:
        """Also the address at which the history starts."""
        if region.space != "shared":
            return self._launch.histories.get(region, (None, 0))
        if region not in self._shared:
            warps_kept = self._ordering.shape[1] if self._has_teams else 1
            self._shared[region] = History(region.data.shape[-1], True, warps_kept), region.origin
        return self._shared[region]

    def _write(self, history: History, event: Event, copier: int = 0) -> None:
        history.stamp_reads_near(event)
        has_equal_writers = self._conflicts.check(history, event)
        if history.add_write(event, copier, keeps_earlier=has_equal_writers or event.role is not Role.WRITE):
            self._conflicts.check_among_themselves(history, event)

    def _land(self, copies: list[Event], copier: int) -> None:
        """A cp.async reads and writes at some moment between its start and its wait, so it counts at both."""
        for copy in copies:
            self._launch.accesses.append(copy.access)
            if copy.region.space == "shared":
                self._write(self._shared[copy.region][0], replace(copy, time=self._now), copier)
                continue
            history, ranks = self._launch.histories[copy.region][0], self._ordering.ranks.reshape(-1, 1, 1)
            if copier:
                self._in_flight.note(history, copy, (copy.actors & THREAD) + self._ordering.threads, ranks, self._now)
            else:
                self._in_flight.note(history, copy, _NOBODY, _NOBODY, 0)
                history.add_read(replace(copy, time=self._now))

    def _use_flag(self, flags: Flags, history: History, event: Event) -> None:
        instruction = event.access.instruction
        words, actors = history.flag_words(event)
        blocks = (actors >> BLOCK_SHIFT) - self._first_block
        if event.role is Role.POLL:
            nodes = history.marks[words]
        else:
            if instruction.has("release", "acq_rel"):
                self.fence(event.mask, instruction)
            nodes = flags.write(history.marks, words, blocks, event.mask, event.time, event.access.kind == "atomic")
        if instruction in self._launch.dataflow.acquiring:
            history.is_flag[words] = True
            flags.read(nodes, blocks, event.mask)
            if instruction.has("acquire", "acq_rel") and not instruction.has("cta"):
                self._stale_reads.acquire(event.mask)
