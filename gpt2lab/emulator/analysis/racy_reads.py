"""Reads of global memory that race with a write. Such a read is harmless if its value is dropped.

Kernels do that on purpose: a thread past the edge of a matrix reads the last row, to save a branch, and stores
nothing. By the time that the write shows the race, the value is long gone. So the launch is run again, with the bytes
at issue undefined to all but their writer, and the race is a fault if one of them gets anywhere.
"""

from dataclasses import dataclass

import numpy as np

from gpt2lab.emulator.analysis.history import History
from gpt2lab.emulator.analysis.race_reports import Distance
from gpt2lab.emulator.analysis.shadow import ALL_BITS, Origin
from gpt2lab.emulator.faults import Finding
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import Access, Pointer, element_type

_NOBODY, _SEVERAL = 0, -1


class RacyReads:
    def __init__(self) -> None:
        self.writers: dict[History, np.ndarray] = {}  # for each byte at issue, its writer's actor plus one
        self._races: dict[Instruction, tuple[Distance, Finding]] = {}  # each load's widest

    def note(self, history: History, cells: np.ndarray, writers: np.ndarray) -> None:
        if history not in self.writers:
            self.writers[history] = np.zeros(history.size, np.int64)
        table = self.writers[history].reshape(-1, history.cell)
        writers = writers[:, None] + 1
        table[cells] = np.where((table[cells] == _NOBODY) | (table[cells] == writers), writers, _SEVERAL)

    def describe(self, load: Instruction, distance: Distance, race: Finding) -> None:
        if load not in self._races or distance > self._races[load][0]:
            self._races[load] = distance, race

    def race_behind(self, escape: Finding) -> Finding:
        """The race of the load that an undefined value came from, unless __syncwarp() would mend only that one."""
        widest = max(self._races.values(), key=lambda each: each[0])
        own = self._races.get(escape.origin, widest) if escape.origin else widest
        return own[1] if own[0] > Distance.SAME_WARP or widest[0] is Distance.SAME_WARP else widest[1]


@dataclass
class RacyShadow:
    """Stands for the `Shadow` of a global array in the second run, as one batch sees it."""

    writers: np.ndarray
    start: int  # the address of the first of them
    actors: np.ndarray

    def origin(self, load: Instruction) -> Origin:
        return Origin("a read that races with a write", load)

    def read(self, access: Access, pointer: Pointer, offset: int) -> np.ndarray:
        first = pointer.relative + (pointer.lowest + offset - self.start)
        writers = self.writers[first[..., None] + np.arange(access.width)]
        is_racy = (writers != _NOBODY) & (writers != self.actors[..., None] + 1)
        return (is_racy * np.uint8(ALL_BITS)).view(element_type(access.width))[..., 0]

    def is_defined(self, access: Access, pointer: Pointer, offset: int) -> bool:
        return access.kind != "load" or not self.read(access, pointer, offset)[..., None].view(np.uint8).any()

    def define(self, access: Access, pointer: Pointer, offset: int) -> None:
        """A write does not end the race."""
