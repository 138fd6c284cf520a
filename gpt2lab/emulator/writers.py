"""Notes which thread wrote each element of an array."""

import math
from collections.abc import Sequence

import numpy as np

from gpt2lab.emulator.analysis.traffic import Trace, TrafficCounter
from gpt2lab.emulator.cluster import coordinates
from gpt2lab.emulator.execution.layout import Argument
from gpt2lab.emulator.kernel import EmulatedKernel
from gpt2lab.emulator.lanes import WARP, spread
from gpt2lab.emulator.regions import Access, Pieces, Pointer, Region, select
from gpt2lab.emulator.tiles import MappedArray
from gpt2lab.limits import Triple

NOBODY = -1


class _WriterLog(TrafficCounter):
    """Sees every access, as a traffic counter does, and keeps only the writes to one argument."""

    def __init__(self, warps: int, argument: int, array: np.ndarray) -> None:
        super().__init__(warps, None, 0)
        self._name, self._itemsize = f"argument {argument}", array.itemsize
        self.writers = np.full(array.size, NOBODY)  # each a thread's number in the grid, counting whole warps

    def record(self, access: Access, region: Region, pointer: Pointer, offset: int, blocks: range) -> None:
        if region.name != self._name or access.kind == "load":
            return
        shape = len(blocks), self.warps, WARP
        busy = spread(pointer.mask, shape)
        offsets = spread(pointer.relative, shape)[busy] + pointer.lowest + offset - region.start
        self._note(offsets, access.width, np.flatnonzero(busy) + blocks.start * self.warps * WARP)

    def record_copy(self, pieces: Pieces, blocks: range) -> None:
        """A bulk store counts as a write of the thread that starts it."""
        if pieces.region.name == self._name and pieces.access.kind != "load":
            starters = (pieces.blocks + blocks.start) * self.warps * WARP + pieces.threads
            offsets, threads = select(pieces.pointer.mask, pieces.pointer.relative + pieces.first, starters)
            self._note(offsets, pieces.access.width, threads)

    def _note(self, offsets: np.ndarray, width: int, threads: np.ndarray) -> None:
        for element in range(-(-width // self._itemsize)):
            self.writers[offsets // self._itemsize + element] = threads


class WatchedKernel(EmulatedKernel):
    def writers(
        self, grid: Triple, block: Triple, args: Sequence[Argument], shared_bytes: int, argument: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Launch the kernel. Returns the block, and its thread, that last wrote each element of `args[argument]`."""
        warps = -(-math.prod(block) // WARP)
        watched = args[argument]
        self._log = _WriterLog(
            warps, argument, watched.array if isinstance(watched, MappedArray) else np.asarray(watched)
        )
        self.run(grid, block, args, shared_bytes, races=False)
        blocks, threads = np.divmod(self._log.writers, warps * WARP)
        places = [coordinates(number, grid, self._function.cluster) for number in range(math.prod(grid))]
        numbers = np.ravel_multi_index(tuple(np.transpose(places)), grid, order="F")
        return np.where(blocks == NOBODY, NOBODY, numbers[blocks]), np.where(blocks == NOBODY, NOBODY, threads)

    def _traffic_counter(self, grid: Triple, warps: int, trace: Trace | None) -> TrafficCounter:
        return self._log
