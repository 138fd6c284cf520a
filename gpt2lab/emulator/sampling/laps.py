"""Samples the laps of a long loop: it runs a burst of them, jumps ahead, and counts the burst again for those passed.

A jump is possible where the loop's exit test moves by the same amount in every lap. Each register that does so too is
moved on with it, and the others keep their values.
"""

from dataclasses import dataclass, field

import numpy as np

from gpt2lab.emulator.instructions.batch import as_type
from gpt2lab.emulator.ptx.syntax import Instruction, Register

_JUMPS = 6  # in one run of a loop. Where the work of a lap changes steadily, the bursts between them follow it
_NEVER = np.int64(1) << 60


@dataclass(frozen=True, kw_only=True)
class Loop:
    """`head` and `end` are its first and its last basic block."""

    head: int
    end: int
    way_out: int | None  # the basic block that follows it
    carried: list[Register]  # that one lap leaves to the next
    tests: list[Instruction]  # the comparisons of integers that decide its exits
    is_polling: bool  # it does nothing but wait for another thread


@dataclass
class Progress:
    """One run of a loop, from its entry to its exit."""

    spent: int  # the walk's effort as this burst began
    counts: list[np.ndarray]  # and the counts of the loop's basic blocks
    laps: int = 0  # in this burst
    history: list[list[np.ndarray]] = field(default_factory=list)  # the last laps' carried values, then their tests'
    left: np.ndarray | None = None  # the laps that each thread can pass over, as of this burst's start
    strides: list[np.ndarray] = field(default_factory=list)  # of the carried registers, in a lap
    jump: int = 0

    def note(self, values: list[np.ndarray]) -> None:
        self.history = [*self.history[-2:], values]

    def plan(self, loop: Loop, mask: np.ndarray) -> bool:
        """Work out the laps that are left from the last three. False if they do not tell."""
        carried = len(loop.carried)
        left = np.full((1, 1, 1), _NEVER)
        for first in range(carried, len(self.history[0]), 2):
            gaps = [lap[first].astype(np.int64) - lap[first + 1].astype(np.int64) for lap in self.history]
            stride = _steady_stride(gaps)
            closing = np.sign(gaps[-1]) * np.sign(stride) < 0
            left = np.minimum(left, np.where(closing, abs(gaps[-1]) // np.maximum(abs(stride), 1) - 1, _NEVER))
        left = np.where(mask & (left < _NEVER), np.maximum(left, 0), 0)
        if not left.any():
            return False
        level = np.maximum(left.max(axis=(1, 2), keepdims=True) - 1, 0)
        left = np.minimum(left, level)  # threads that end one lap apart stay side by side
        self.left, self.jump = left + self.laps, -(-int(left.max()) // _JUMPS)
        self.strides = [
            _steady_stride([as_type(lap[at], np.dtype(f"u{register.size}")) for lap in self.history])
            for at, register in enumerate(loop.carried)
        ]
        return True

    def take_jump(self, mask: np.ndarray) -> np.ndarray:
        """The laps that each thread passes over now. None jumps past its own exit."""
        assert self.left is not None
        passed = np.clip(self.left - self.laps, 0, self.jump) * mask
        self.left = self.left - self.laps - passed
        return passed


def _steady_stride(values: list[np.ndarray]) -> np.ndarray:
    first, second, third = values
    return np.where(third - second == second - first, third - second, 0).astype(third.dtype)
