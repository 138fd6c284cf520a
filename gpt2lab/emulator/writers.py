"""Notes which thread wrote each element of an array."""

import math
from collections.abc import Sequence

import numpy as np

from gpt2lab.emulator.analysis.traffic import Trace, TrafficCounter
from gpt2lab.emulator.kernel import EmulatedKernel
from gpt2lab.emulator.lanes import WARP, spread
from gpt2lab.emulator.regions import Access, Pointer, Region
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
        first = (spread(pointer.relative, shape)[busy] + pointer.lowest + offset - region.start) // self._itemsize
        threads = np.flatnonzero(busy) + blocks.start * self.warps * WARP
        for element in range(-(-access.width // self._itemsize)):
            self.writers[first + element] = threads


class WatchedKernel(EmulatedKernel):
    def writers(
        self, grid: Triple, block: Triple, args: Sequence[np.ndarray | np.generic], shared_bytes: int, argument: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Launch the kernel. Returns the block, and its thread, that last wrote each element of `args[argument]`."""
        warps = -(-math.prod(block) // WARP)
        self._log = _WriterLog(warps, argument, np.asarray(args[argument]))
        self.run(grid, block, args, shared_bytes, races=False)
        blocks, threads = np.divmod(self._log.writers, warps * WARP)
        return blocks, np.where(blocks == NOBODY, NOBODY, threads)

    def _traffic_counter(self, grid: Triple, warps: int, trace: Trace | None) -> TrafficCounter:
        return self._log
