"""Runs the blocks of one launch, a batch at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpt2lab._errors import TooLargeError
from gpt2lab._launch_limits import Triple
from gpt2lab.emulator._batch import Batch, Undefined, special_registers
from gpt2lab.emulator._faults import FaultError, Finding
from gpt2lab.emulator._lanes import WARP, compact
from gpt2lab.emulator._layout import Layout
from gpt2lab.emulator._memory import Memory
from gpt2lab.emulator._program import Step
from gpt2lab.emulator._regions import Region
from gpt2lab.emulator._scheduler import Scheduler
from gpt2lab.emulator._watchdog import Watchdog

_BATCH_THREADS = 1 << 15  # enough to hide Python's overhead, few enough that registers stay in the CPU's cache
_BATCH_BYTES = 1 << 26
_RESIDENT_THREADS = 132 * 2048  # what an H100 holds at once: a block cannot wait for one beyond these


@dataclass(frozen=True, kw_only=True)
class Grid:
    name: str  # of the kernel
    grid: Triple
    block: Triple
    layout: Layout
    register_count: int
    patience: float

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP)

    def run(
        self,
        steps: list[Step],
        memory_for: Callable[[list[Region], range], Memory],
        undefined: dict[int, Undefined] | None = None,
        block_bytes: int = 0,
    ) -> Finding | TooLargeError | None:
        """Gives what stopped the launch, if anything did. `block_bytes` is what watching one block takes."""
        blocks, watchdog = range(math.prod(self.grid)), Watchdog(self.name, self.patience)
        block_bytes += self.layout.private_bytes(self.threads) + 1
        size = max(1, min(_BATCH_THREADS // (self.warps * WARP), _BATCH_BYTES // block_bytes))
        existing = compact(np.arange(self.warps * WARP).reshape(1, self.warps, WARP) < self.threads)

        def start(part: range) -> Scheduler:
            shape = len(part), self.warps, WARP
            symbols = self.layout.addresses | special_registers(self.grid, self.block, part)
            batch = Batch(shape, self.register_count, symbols, memory_for(self.layout.regions_for(shape), part))
            batch.undefined |= undefined or {}
            return Scheduler(steps, batch, existing, watchdog.check_loop)

        started = finished = 0
        resident: list[Scheduler] = []  # a batch that waits for other blocks stays while the next ones start
        try:
            while finished < len(blocks):
                if started < len(blocks) and (started - finished) * self.threads < _RESIDENT_THREADS:
                    resident.append(start(blocks[started : started + size]))
                    started = min(started + size, len(blocks))
                for scheduler in resident.copy():
                    if scheduler.advance():
                        resident.remove(scheduler)
                        finished += len(scheduler.batch.memory.blocks)
                        watchdog.note_progress(finished, len(blocks))
                if resident and watchdog.is_deadlocked(resident):
                    scheduler = resident[0]
                    raise scheduler.deadlock()
        except FaultError as fault:
            return fault.finding(scheduler.batch.memory.blocks.start)
        except TooLargeError as error:
            return error
        return None
