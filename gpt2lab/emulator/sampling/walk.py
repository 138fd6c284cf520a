"""Walks some threads of some blocks through a kernel, and counts how often each warp runs each basic block."""

from collections import Counter

import numpy as np

from gpt2lab.emulator.instructions.batch import Batch, as_type, reader
from gpt2lab.emulator.lanes import any_along, compact
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction
from gpt2lab.emulator.sampling.laps import Loop, Progress
from gpt2lab.emulator.sampling.route import Move, Route, Stretch
from gpt2lab.emulator.sampling.watch import SampleWatch, ScoutWatch, Watch
from gpt2lab.errors import TooLargeError

# Effort is counted in actions, not in seconds, so that every machine takes the same sample.
_LOOP_EFFORT = 12_000  # a loop that takes less is run whole
_WALK_EFFORT = 25_000  # past this, loops get less and less
_MOST_EFFORT = 400_000
_BURSTS = 8
_STUDIED_VISITS = 8  # and after these, ever fewer
_NOBODY = np.zeros((1, 1, 1))


class Walk:
    """The threads that are furthest behind go first. So they keep in step, as if every instruction were a barrier.

    A scout has one lane for each warp, and lacks the data that a loop may wait for. It gives such a loop up.
    """

    def __init__(self, route: Route, batch: Batch, watch: Watch) -> None:
        self._route, self._batch, self._watch, self._is_scout = route, batch, watch, isinstance(watch, ScoutWatch)
        self.counts = [_NOBODY] * len(route.stretches)  # of each warp, with the laps that were passed over
        self.ran = [_NOBODY] * len(route.stretches)  # without them
        self.studied = [0.0] * len(route.stretches)  # the warps' visits that the watch's tallies stand for
        self.trace: list[int] = []
        self._visits = Counter[int]()
        self._spent = 0
        self._groups: dict[tuple[int, int], np.ndarray] = {}  # (basic block, 0), or (a loop's end, 1 + its length)
        self._progress: dict[int, Progress] = {}
        tests = [test for loop in route.loops.values() for test in loop.tests]
        self._readers = {test: [reader(each, test.dtype) for each in test.operands[1:3]] for test in tests}
        self._compared: dict[Instruction, list[np.ndarray]] = {test: [_NOBODY, _NOBODY] for test in tests}

    def run(self, threads: np.ndarray) -> None:
        self._groups[0, 0] = threads
        while self._groups:
            at, length = key = min(self._groups)
            mask = self._groups.pop(key)
            if length:
                self._end_lap(self._route.loops[at - length + 1], mask)
            else:
                self._visit(at, mask)

    def _visit(self, at: int, mask: np.ndarray) -> None:
        stretch = self._route.stretches[at]
        if at in self._route.loops and at not in self._progress:
            self._progress[at] = Progress(self._spent, self.counts[at : self._route.loops[at].end + 1])
        warps = any_along(mask, (2,))
        self.counts[at], self.ran[at] = self.counts[at] + warps, self.ran[at] + warps
        self.trace.append(at)
        self._spent += stretch.effort
        self._visits[at] += 1
        weight = 0
        if isinstance(self._watch, SampleWatch) and (weight := _weight_of_visit(self._visits[at])):
            self.studied[at] += weight * self._watch.total(warps)
        self._watch.weight = weight
        protected = self._needed_by_others()
        for move in stretch.studied_moves if weight else stretch.moves:
            self._act(move, mask, protected)
        self._leave(at, stretch, mask)

    def _act(self, move: Move, mask: np.ndarray, protected: int) -> None:
        batch, instruction = self._batch, move.instruction
        batch.mask, batch.protected = mask, protected
        if move.guard:
            batch.mask, batch.protected = compact(mask & move.guard(batch)), -1
            if not batch.mask.any():
                return
        if instruction in self._readers:
            self._compared[instruction] = [read(batch) for read in self._readers[instruction]]
        move.action(batch)
        if self._is_scout:  # a shuffle or a vote has written out all 32 lanes
            for register in instruction.written:
                batch.registers[register.index] = batch.registers[register.index][..., :1]

    def _leave(self, at: int, stretch: Stretch, mask: np.ndarray) -> None:
        last = stretch.last
        if last.name == "brx":
            choice = reader(last.operands[0], TYPES["u32"])(self._batch)
            ways = [(to, mask & (choice == index)) for index, to in enumerate(stretch.successors)]
        elif stretch.guard and last.name in ("bra", "exit"):
            taken = stretch.guard(self._batch)
            ways = list(zip(reversed(stretch.successors), (_among(mask, ~taken), _among(mask, taken)), strict=False))
        else:
            ways = [(to, mask) for to in stretch.successors]
        for to, threads in ways:
            if to > at:
                self._join((to, 0), threads)
            else:  # threads that start the next lap wait for those that are still in this one
                self._join((self._route.loops[to].end, self._route.loops[to].end - to + 1), threads)
        following = min(self._groups, default=(len(self.counts), 0))[0]
        for head in [head for head in self._progress if following > self._route.loops[head].end]:
            del self._progress[head]

    def _join(self, key: tuple[int, int], mask: np.ndarray) -> None:
        if key in self._groups:
            self._groups[key] = compact(self._groups[key] | mask)
        elif mask.any():
            self._groups[key] = mask

    def _needed_by_others(self) -> int:
        needed = 0
        for at, length in self._groups:
            needed |= self._route.stretches[at - length + 1 if length else at].live
        return needed

    def _end_lap(self, loop: Loop, mask: np.ndarray) -> None:
        progress, registers = self._progress.get(loop.head), self._batch.registers
        if progress is None:  # it was entered in the middle
            self._join((loop.head, 0), mask)
            return
        progress.laps += 1
        if progress.left is None:
            compared = [value for test in loop.tests for value in self._compared[test]]
            progress.note([registers[each.index] for each in loop.carried] + compared)
        allowed = _LOOP_EFFORT / (1 + self._spent / _WALK_EFFORT) ** 2
        effort = self._spent - progress.spent
        if not loop.is_polling and effort * _BURSTS >= allowed and len(progress.history) == 3:
            if progress.left is None and progress.plan(loop, mask):
                assert progress.left is not None
                progress.jump *= bool(progress.left.max() * effort > allowed * progress.laps)
            if progress.jump:
                self._jump(loop, progress, mask)
        is_lost = self._is_scout and progress.left is None and effort > allowed and progress.laps > _BURSTS
        if loop.is_polling or is_lost:
            del self._progress[loop.head]
            if loop.way_out is not None:
                self._join((loop.way_out, 0), mask)
        elif self._spent > _MOST_EFFORT:
            lines = self._route.stretches[loop.end].last.locations
            where = f" at {lines[0].file}:{lines[0].line}" if lines else ""
            raise TooLargeError(f"The loop{where} is long, and no counter tells how long. Use a smaller shape.")
        else:
            self._join((loop.head, 0), mask)

    def _jump(self, loop: Loop, progress: Progress, mask: np.ndarray) -> None:
        passed, registers = compact(progress.take_jump(mask)), self._batch.registers
        for register, stride in zip(loop.carried, progress.strides, strict=True):
            if stride.any():
                value = as_type(registers[register.index], stride.dtype)
                registers[register.index] = value + stride * passed.astype(stride.dtype)
        again = passed.max(axis=2, keepdims=True) / progress.laps
        for at, before in enumerate(progress.counts, loop.head):
            self.counts[at] = self.counts[at] + (self.counts[at] - before) * again
        progress.spent, progress.counts, progress.laps = self._spent, self.counts[loop.head : loop.end + 1], 0


def _among(mask: np.ndarray, condition: np.ndarray) -> np.ndarray:
    """The very same array if all its threads meet the condition, so that caches recognise it."""
    if condition.size == 1:
        return mask if condition else condition
    return compact(mask & condition) if (mask & ~condition).any() else mask


def _weight_of_visit(number: int) -> int:
    """How many visits of a basic block this one stands for, in the study of its accesses. Most stand for none."""
    gap = 1 if number <= _STUDIED_VISITS else 1 << (number - 1).bit_length() - 2
    return gap if number % gap == 0 else 0
