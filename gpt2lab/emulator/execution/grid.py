"""Runs the blocks of one launch, a batch at a time, and tells a launch that is slow from one that will never end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpt2lab.emulator.cluster import LONE_BLOCKS
from gpt2lab.emulator.execution.layout import Layout
from gpt2lab.emulator.execution.scheduler import Scheduler
from gpt2lab.emulator.faults import FaultError, Finding
from gpt2lab.emulator.instructions.batch import Batch, Undefined, special_registers
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.lanes import WARP, compact
from gpt2lab.emulator.regions import Region
from gpt2lab.errors import TooLargeError
from gpt2lab.limits import Triple

_LAUNCH_PATIENCE = 30  # a whole launch may take this many times as long as a loop that gets nowhere
_BATCH_PATIENCE = 6  # and a batch that keeps reaching new addresses, this many times
_IDLE_PATIENCE = 0.2  # and threads that do nothing but poll, this many times
_IDLE_ROUNDS = 300  # on any CPU, a wait that gives up after 256 laps gets to do so


class Watchdog:
    """Looks at the resident batches after each round, in which every thread has run until it had to wait."""

    def __init__(self, name: str, patience: float) -> None:
        self.name, self.patience = name, patience
        self.began = self.progressed = self.worked = self.looked = self.explored = time.thread_time()
        self.visited: dict[range, int] = {}  # how many addresses each batch had reached
        self.fingerprints: list[int] = []
        self.whereabouts: list[int] = []
        self.changes = self.reads = self.idle_rounds = 0

    def check_loop(self, scheduler: Scheduler, threads: np.ndarray) -> None:
        """A long loop keeps reaching new addresses. An endless one that stays in bounds soon runs out of them."""
        now, memory = time.thread_time(), scheduler.batch.memory
        if len(memory.visited) > self.visited.get(memory.blocks, 0):
            self.visited[memory.blocks], self.explored = len(memory.visited), now
        if now > max(self.progressed, self.explored) + self.patience:
            detail = f"it is still looping after {scheduler.laps:,} laps, and has long reached no new address."
            detail += " If it waits for a flag, read that through a volatile pointer or with an atomic."
            raise FaultError("endless loop", detail, threads)
        if (
            now > self.progressed + _BATCH_PATIENCE * self.patience
            or now > self.began + _LAUNCH_PATIENCE * self.patience
        ):
            raise self.too_large(f"its blocks are still at work after {now - self.began:,.0f} s")

    def note_progress(self, finished: int, blocks: int) -> None:
        """A batch has ended, which makes `finished` of the launch's blocks."""
        self.progressed = self.worked = time.thread_time()
        self.fingerprints, self.whereabouts = [], []  # the next batch may stand just where this one stood
        spent = self.progressed - self.began
        left = spent * (blocks / finished - 1)
        if spent > self.patience / 10 and left > _LAUNCH_PATIENCE * self.patience:
            raise self.too_large(f"its {blocks:,} blocks would take about {left:,.0f} s more")

    def too_large(self, why: str) -> TooLargeError:
        return TooLargeError(
            f"The launch of {self.name} is too large to emulate: {why}. Use a smaller problem or a GPU."
        )

    def is_deadlocked(self, resident: list[Scheduler]) -> bool:
        """True if the round changed nothing, or if for a while threads have only polled and counted their laps."""
        now = time.thread_time()
        changes = sum(scheduler.batch.memory.changes for scheduler in resident)
        reads = sum(scheduler.batch.reads for scheduler in resident)
        whereabouts = [scheduler.whereabouts() for scheduler in resident]
        wrote, moved = changes != self.changes, whereabouts != self.whereabouts
        is_idle = not wrote and not moved and reads == self.reads
        self.idle_rounds = self.idle_rounds + 1 if is_idle else 0
        if not is_idle:
            self.worked = now
        if wrote and moved:  # a persistent kernel ends no block, but its threads hand work to each other
            self.progressed = now
        elif is_idle:  # waiting ends as a deadlock, not as an endless loop
            self.progressed += now - max(self.looked, self.progressed)
        self.looked = now
        before = self.fingerprints
        self.fingerprints = [] if wrote or moved else [scheduler.fingerprint() for scheduler in resident]
        self.changes, self.reads, self.whereabouts = changes, reads, whereabouts
        has_idled = self.idle_rounds > _IDLE_ROUNDS and now - self.worked > _IDLE_PATIENCE * self.patience
        return has_idled or (bool(before) and before == self.fingerprints)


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
    multiprocessors: int
    cluster: Triple = LONE_BLOCKS
    # The last block starts only when the others can go no further. In step, a wait that ends too soon would not show.
    has_straggler: bool = False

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
        most, together = (
            min(_BATCH_THREADS // (self.warps * WARP), _BATCH_BYTES // block_bytes),
            math.prod(self.cluster),
        )
        size = max(1, most // together) * together
        existing = compact(np.arange(self.warps * WARP).reshape(1, self.warps, WARP) < self.threads)

        def start(part: range) -> Scheduler:
            shape = len(part), self.warps, WARP
            special = special_registers(self.grid, self.block, part, self.cluster, self.multiprocessors)
            symbols = self.layout.addresses | special
            batch = Batch(shape, self.register_count, symbols, memory_for(self.layout.regions_for(shape), part))
            batch.undefined |= undefined or {}
            return Scheduler(steps, batch, existing, watchdog.check_loop)

        started = finished = 0
        on_time = len(blocks) - together * self.has_straggler
        resident: list[Scheduler] = []  # a batch that waits for other blocks stays while the next ones start
        try:
            while finished < len(blocks):
                if started < len(blocks) and (started - finished) * self.threads < _RESIDENT_THREADS:
                    end = min(started + size, on_time if started < on_time else len(blocks))
                    resident.append(start(blocks[started:end]))
                    started = end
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
