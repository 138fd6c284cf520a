"""Decides which threads of a batch run next.

Threads at the same instruction form a group, and run as one. A branch may split a group. The group that is furthest
behind runs first, until it catches up with another and joins it, or has to wait.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from gpt2lab.emulator.execution.counted_barriers import passing_counted_barriers
from gpt2lab.emulator.execution.scattered_lanes import meeting_lanes
from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import UNSET, Batch
from gpt2lab.emulator.instructions.clusters import passing_barrier
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.instructions.wgmma import whole_warpgroups
from gpt2lab.emulator.lanes import (
    ALL_LANES,
    EVERYONE,
    LANE,
    any_along,
    ballot,
    compact,
    first_of,
    spread,
)
from gpt2lab.emulator.ptx.syntax import Instruction

_Groups = dict[int, np.ndarray]  # position in the code -> the threads that are there
_TimeCheck = Callable[["Scheduler", np.ndarray], None]
_OF_WARPGROUPS = "wgmma", "setmaxnreg"
_WHOLE_WARPGROUP = "a {} needs all 128 threads of a warpgroup: four whole warps, from a multiple of four."
_LAPS_BETWEEN_LOOKS_AT_THE_CLOCK = 16
_LAPS_BETWEEN_TURNS = 1024  # for a loop that may be polling several addresses in turn


class Scheduler:
    def __init__(self, steps: list[Step], batch: Batch, threads: np.ndarray, check_time: _TimeCheck) -> None:
        self.steps = steps
        self.batch = batch
        self.alive = threads
        self.ready: _Groups = {0: threads}
        self.at_barrier: _Groups = {}
        self.at_warp_barrier: _Groups = {}
        self.polling: _Groups = {}
        self.position = 0  # of the running instruction
        self.laps = 0
        self._check_time = check_time  # raises if the threads that it is given have looped for too long

    def advance(self) -> bool:
        """Run until every thread has ended (True), or those left wait for a write from elsewhere (False)."""
        while self.polling:
            _join(self.ready, *self.polling.popitem())
        try:
            while self.ready or self._release():
                position = min(self.ready)
                self._run(position, self.ready.pop(position))
            if not self.polling and (self.at_barrier or self.at_warp_barrier):
                raise self._stuck()
        except FaultError as fault:
            fault.instruction = fault.instruction or self.steps[self.position].instruction
            raise
        return not self.polling

    def fingerprint(self) -> int:
        """Stays the same from one `advance` to the next only if that changed no register that is still needed."""
        needed = self._needed_by_waiting_threads()
        return hash(tuple(value.tobytes() for index, value in enumerate(self.batch.registers) if needed >> index & 1))

    def whereabouts(self) -> int:
        """Stays the same from one `advance` to the next if all threads wait where they did, and have met nowhere."""
        groups = frozenset((position, mask.tobytes()) for position, mask in self._waiting())
        return hash((self.batch.meetings, groups))

    def deadlock(self) -> FaultError:
        stuck = reduce(np.logical_or, self.polling.values())
        if fault := next(filter(None, (explain(stuck) for explain in self.batch.stalls.values())), None):
            return fault
        first, *others = sorted(self.polling)
        detail = "it waits in a loop for a value that no running thread will write."
        waits = [*map(self._poll_from, others), *(self.steps[position].instruction for position in self.at_barrier)]
        if lines := sorted({(each.file, each.line) for wait in waits for each in wait.locations[-1:]}):
            detail += f" Others wait at {', '.join(f'{file}:{line}' for file, line in lines)}."
        return FaultError("deadlock", detail, self.polling[first], self._poll_from(first))

    def _poll_from(self, position: int) -> Instruction:
        polls = (step.instruction for step in self.steps[position:] if step.instruction in self.batch.polls)
        return next(polls, self.steps[position].instruction)

    def _waiting(self) -> list[tuple[int, np.ndarray]]:
        queues = self.ready, self.at_barrier, self.at_warp_barrier, self.polling
        return [group for queue in queues for group in queue.items()]

    def _needed_by_waiting_threads(self) -> int:
        needed = 0
        for position, _ in self._waiting():
            needed |= self.steps[position].live
        return needed

    def _run(self, position: int, mask: np.ndarray) -> None:
        """Run one group until it splits, waits, ends or catches up with the next."""
        batch, steps, registers = self.batch, self.steps, self.batch.registers
        protected = self._needed_by_waiting_threads()
        batch.mask, batch.protected = mask, protected
        next_group = min(self.ready, default=len(steps))
        while position < next_group:
            step = steps[position]
            self.position = position
            if step.guard is None and step.kind == "plain" and not step.barriers:
                step.action(batch)
                position += 1
            else:
                following = self._control(step, position, mask)
                if following is None:
                    return
                position = following
                batch.mask, batch.protected = mask, protected
            for index in step.dying:  # NumPy can reuse their memory while it is still in the cache
                if not protected >> index & 1:
                    registers[index] = UNSET
        _join(self.ready, position, mask)

    def _control(self, step: Step, position: int, mask: np.ndarray) -> int | None:
        """Run a step that may split the group or hold it up. Gives where it goes on, or None if it is queued."""
        if step.bypass and self.batch.undefined and (bypassing := step.bypass(self.batch)):
            _join(self.ready, *bypassing)
            _join(self.ready, position, compact(mask & ~bypassing[1]))
            return None
        taking, skipping = _split(mask, step.guard(self.batch)) if step.guard else (mask, None)
        if taking is None:
            return position + 1
        if self.at_barrier and self.batch.memory.races:
            self._check_no_barrier_skipped(step, taking)
        if step.kind == "warp":
            self._check_in_own_mask(step, taking)
            if taking.shape[2] > 1 and step.instruction.has("aligned"):
                self._check_warps_are_whole(step, taking)
        if step.kind == "plain" or (step.kind == "warp" and self._complete(step, taking) is taking):
            self._act(step, position, taking, is_whole_group=skipping is None)
            if step.kind == "warp" and self.batch.memory.races:
                self.batch.memory.races.exchange(taking)
            return position + 1
        if step.kind == "branch" and step.operand is None:
            target = step.successors[0]
            if target <= position and self._lap(taking):
                _join(self.polling, target, taking)
            elif skipping is None:
                return target
            else:
                _join(self.ready, target, taking)
        elif step.kind == "branch":
            self._branch_by_table(step, taking)
        elif step.kind == "exit":
            self.alive = compact(self.alive & ~taking)
            if self.batch.memory.races:
                self.batch.memory.races.leave(self.alive)
        elif step.kind == "warp":
            _join(self.at_warp_barrier, position, taking)
        elif skipping is None and not self._waiting() and step.instruction.is_block_barrier:
            self._pass_barrier(position, taking, EVERYONE)
            return position + 1
        else:
            _join(self.at_barrier, position, taking)
        if skipping is not None:
            _join(self.ready, position + 1, skipping)
        return None

    def _act(self, step: Step, position: int, mask: np.ndarray, is_whole_group: bool) -> None:
        self.batch.mask = mask
        if not is_whole_group:
            self.batch.protected |= self.steps[position + 1].live
        step.action(self.batch)

    def _lap(self, mask: np.ndarray) -> bool:
        """Note a jump backwards. True if the loop is waiting for another thread, which should now get its turn."""
        self.laps += 1
        if self.laps % _LAPS_BETWEEN_LOOKS_AT_THE_CLOCK == 0:
            self._check_time(self, mask)
        is_polling, self.batch.is_polling = self.batch.is_polling, False
        return is_polling or (bool(self.batch.polls) and self.laps % _LAPS_BETWEEN_TURNS == 0)

    def _branch_by_table(self, step: Step, mask: np.ndarray) -> None:
        assert step.operand is not None
        step.action(self.batch)
        choice, count = step.operand(self.batch), len(step.instruction.targets)
        if (beyond := mask & (choice >= count)).any():
            raise FaultError("out of bounds", f"it jumps past the end of a table of {count} branches.", beyond)
        self._lap(mask)
        for index in range(count):
            _join(self.ready, step.successors[index], mask & (choice == index))

    def _check_in_own_mask(self, step: Step, mask: np.ndarray) -> None:
        assert step.operand is not None
        members = step.operand(self.batch)
        if (members.size > 1 or members.item() != ALL_LANES) and (outside := mask & (members >> LANE & 1 == 0)).any():
            detail = (
                f"its lane is not in the mask {first_of(outside, members):#010x} that it passes. Every lane must be."
            )
            raise FaultError("lane outside its mask", detail, outside)

    def _check_warps_are_whole(self, step: Step, mask: np.ndarray) -> None:
        if step.instruction.name not in _OF_WARPGROUPS and (short := mask & (ballot(self.alive) != ALL_LANES)).any():
            detail = f"{step.instruction.name} needs all 32 lanes of its warp, and some have returned or do not exist."
            raise FaultError("divergent barrier", detail, short)

    def _complete(self, step: Step, mask: np.ndarray) -> np.ndarray:
        """The threads for which every lane that they name has arrived or ended. If that is all, the mask itself."""
        if step.instruction.name in _OF_WARPGROUPS:
            return self._complete_warpgroups(step, mask)
        if mask.shape[2] == 1 or mask is self.alive:
            return mask
        assert step.operand is not None
        lacking = mask & (ballot(self.alive & ~mask) & step.operand(self.batch) != 0)
        return mask & ~lacking if lacking.any() else mask

    def _complete_warpgroups(self, step: Step, mask: np.ndarray) -> np.ndarray:
        complete = whole_warpgroups(mask, self.batch.shape)
        if complete is not mask and (short := mask & ~whole_warpgroups(self.alive, self.batch.shape)).any():
            raise FaultError(
                "divergent barrier", _WHOLE_WARPGROUP.format(step.instruction.name), short, step.instruction
            )
        return complete

    def _pass_barrier(self, position: int, mask: np.ndarray, blocks: np.ndarray) -> None:
        if self.batch.memory.races:
            self.batch.memory.races.block_barrier(blocks)
        self.batch.meetings += 1
        self.batch.mask = mask
        self.steps[position].action(self.batch)

    def _release(self) -> bool:
        """Let go the warps, or failing that the blocks, whose threads have all arrived or ended."""
        for position, mask in list(self.at_warp_barrier.items()):
            complete = self._complete(self.steps[position], mask)
            _join(self.ready, position, complete)
            _join(self.at_warp_barrier, position, self.at_warp_barrier.pop(position) & ~complete)
        if self.ready or self._release_scattered_lanes():
            return True
        for position, mask in list(passing_counted_barriers(self.steps, self.at_barrier, self.alive, self.batch)):
            _join(self.at_barrier, position, compact(self.at_barrier.pop(position) & ~mask))
            _join(self.ready, position + 1, mask)
        for position, mask in list(self.at_barrier.items()):
            if self.steps[position].instruction.has("cluster"):
                self._release_clusters(position, passing_barrier(self.batch, mask, self.alive))
            if not self.steps[position].instruction.is_block_barrier:
                continue
            blocks = ~any_along(self.alive & ~mask, (1, 2))
            passing, staying = _split(mask, blocks)
            if passing is not None:
                del self.at_barrier[position]
                if staying is not None:
                    self.at_barrier[position] = staying
                self.batch.protected = self._needed_by_waiting_threads()
                self._pass_barrier(position, passing, blocks)
                _join(self.ready, position + 1, passing)
        return bool(self.ready)

    def _release_scattered_lanes(self) -> bool:
        for groups in meeting_lanes(self.steps, self.at_warp_barrier, self.alive, self.batch):
            for position, mask in groups.items():
                _join(self.ready, position + 1, mask)
                _join(self.at_warp_barrier, position, self.at_warp_barrier.pop(position) & ~mask)
        return bool(self.ready)

    def _release_clusters(self, position: int, mask: np.ndarray) -> None:
        if mask.any():
            _join(self.at_barrier, position, compact(self.at_barrier.pop(position) & ~mask))
            self.batch.mask = mask
            self.steps[position].action(self.batch)
            _join(self.ready, position + 1, mask)

    def _check_no_barrier_skipped(self, step: Step, mask: np.ndarray) -> None:
        """A thread may end before a barrier, but it may not go around one and carry on working."""
        for position in step.barriers.intersection(self.at_barrier):
            waiting = spread(self.at_barrier[position] & any_along(mask, (1, 2)), self.batch.shape)
            if waiting.any():
                block = any_along(waiting, (1, 2)).argmax()
                other = int(spread(mask, self.batch.shape)[block].argmax()), step.instruction
                detail = "it waits here for a thread of its block that has gone around this barrier."
                raise FaultError("divergent barrier", detail, waiting, self.steps[position].instruction, other)

    def _stuck(self) -> FaultError:
        """Every thread waits at some barrier, and not all at the same."""
        position, mask = next(iter((self.at_warp_barrier or self.at_barrier).items()))
        instruction = self.steps[position].instruction
        if instruction.name in _OF_WARPGROUPS:
            return FaultError("divergent barrier", _WHOLE_WARPGROUP.format(instruction.name), mask, instruction)
        if instruction.is_counted_barrier or instruction.has("cluster"):
            detail = "it waits here for more threads than will ever come."
            return FaultError("divergent barrier", detail, mask, instruction)
        mask = spread(mask, self.batch.shape)
        block, warp, _ = np.unravel_index(mask.argmax(), mask.shape)
        mates = np.zeros(mask.shape, bool)
        mates[block, warp if self.at_warp_barrier else slice(None)] = True
        elsewhere, others = next(
            (at, group & mates) for at, group in self._waiting() if at != position and (group & mates).any()
        )
        other = int(others[block].argmax()), self.steps[elsewhere].instruction
        team = "a lane of its warp" if self.at_warp_barrier else "a thread of its block"
        detail = f"it waits here for {team} that waits somewhere else."
        return FaultError("divergent barrier", detail, mask, self.steps[position].instruction, other)


def _split(mask: np.ndarray, condition: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The threads for which the condition holds, and the rest. None stands for no thread."""
    if condition.size == 1:
        return (mask, None) if condition else (None, mask)
    holds = mask & condition
    if not holds.any():
        return None, mask
    fails = mask & ~condition
    return (compact(holds), compact(fails)) if fails.any() else (mask, None)


def _join(groups: _Groups, position: int, mask: np.ndarray) -> None:
    if position in groups:
        groups[position] = compact(groups[position] | mask)
    elif mask.any():
        groups[position] = mask
