"""A kernel that runs on the CPU: the emulator's one entrance."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpt2lab._errors import KernelError
from gpt2lab._launch_limits import LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS, Triple
from gpt2lab.emulator._batch import Batch, special_registers
from gpt2lab.emulator._counts import Counts, Trace
from gpt2lab.emulator._faults import FaultError
from gpt2lab.emulator._lanes import WARP, compact
from gpt2lab.emulator._layout import Layout, pack_shared, readable_name
from gpt2lab.emulator._memory import Memory
from gpt2lab.emulator._merging import mark_merged_accesses
from gpt2lab.emulator._parser import parse
from gpt2lab.emulator._program import prepare, symbols_in
from gpt2lab.emulator._races import RaceDetector
from gpt2lab.emulator._scheduler import Scheduler
from gpt2lab.emulator._team_races import TeamRaceDetector
from gpt2lab.emulator._traffic import TrafficCounter
from gpt2lab.emulator._watchdog import LAUNCH_PATIENCE, Watchdog

_BATCH_THREADS = 1 << 15  # enough to hide Python's overhead, few enough that registers stay in the CPU's cache
_BATCH_BYTES = 1 << 26
_RESIDENT_THREADS = 132 * 2048  # what an H100 holds at once: a block cannot wait for one beyond these


class EmulatedKernel:
    """The kernel `entry` of some PTX. `sources` maps file names to their text, for messages and per-line counts.

    Its `__device__` and `__constant__` variables keep their values from one launch to the next.
    """

    def __init__(self, ptx: str, entry: str, sources: Mapping[str, str]) -> None:
        self.entry = entry
        self._sources = dict(sources)
        self._function = parse(ptx, entry, self._sources)
        self._steps = prepare(self._function)
        code = [step.instruction for step in self._steps]
        self._has_teams = any(each.is_counted_barrier or each.name == "mbarrier" for each in code)
        used = {name for step in self._steps for name in symbols_in(step.instruction)}
        variables = self._function.variables.values()
        self._private = [each for each in variables if each.space in ("shared", "local") and each.name in used]
        self._has_marked_merges = False  # only counts need them, and a long kernel takes a while
        self._static = [each for each in variables if each.space in ("global", "const")]
        self._contents = {
            each.name: np.frombuffer(bytearray(each.initial.ljust(each.size, b"\0")), np.uint8) for each in self._static
        }

    def run(
        self,
        grid: Triple,
        block: Triple,
        args: Sequence[np.ndarray | np.generic],
        shared_bytes: int = 0,
        *,
        names: Sequence[str] = (),
        constants: Mapping[str, np.ndarray] | None = None,
        races: bool = True,
        count: bool = True,
        trace: Trace | None = None,
        patience: float = 10.0,
    ) -> Counts:
        """Launch the kernel. Arrays change in place. With `count=False` and no `trace`, the counts are all zero.

        `names` are what messages and traces call the arguments, as PTX keeps no names.
        `patience` is how many seconds of CPU time may pass with no block ending, and no threads handing work to
        each other, before a loop counts as endless.
        """
        _check_launch(grid, block, shared_bytes)
        self._fill_constants(constants or {})
        layout = Layout()
        layout.add_arguments(self._function.parameters, args, names)
        layout.add_variables(self._static, self._contents)
        layout.add_private(self._private, shared_bytes)
        threads = math.prod(block)
        warps = -(-threads // WARP)
        traffic = TrafficCounter(warps, trace, _traced_block(trace, grid, warps)) if count or trace else None
        if traffic and not self._has_marked_merges:
            mark_merged_accesses([step.instruction for step in self._steps], pack_shared(self._private)[0])
            self._has_marked_merges = True
        detector = TeamRaceDetector if self._has_teams else RaceDetector

        def start(blocks: range) -> Scheduler:
            shape = len(blocks), warps, WARP
            memory = Memory(layout.regions_for(shape), blocks, traffic, detector(shape) if races else None)
            symbols = layout.addresses | special_registers(grid, block, blocks)
            existing = compact(np.arange(warps * WARP).reshape(1, warps, WARP) < threads)
            return Scheduler(self._steps, Batch(shape, self._function.register_count, symbols, memory), existing)

        block_bytes = layout.private_bytes(threads) + 1
        if races and self._has_teams:  # the detector keeps a stamp a warp for each word, and a clock for each thread
            block_bytes = 2 * warps * block_bytes + 8 * threads**2
        size = max(1, min(_BATCH_THREADS // (warps * WARP), _BATCH_BYTES // block_bytes))
        with np.errstate(all="ignore"):
            self._run_batches(start, grid, block, size, patience)
        return traffic.counts() if traffic else Counts()

    def _run_batches(
        self, start: Callable[[range], Scheduler], grid: Triple, block: Triple, size: int, patience: float
    ) -> None:
        """Run the grid, `size` blocks at a time. A batch that waits for other blocks stays while the next start."""
        blocks = range(math.prod(grid))
        started = finished = 0
        resident: list[Scheduler] = []
        watchdog = Watchdog(patience)
        while finished < len(blocks):
            if started < len(blocks) and (started - finished) * math.prod(block) < _RESIDENT_THREADS:
                resident.append(start(blocks[started : started + size]))
                started = min(started + size, len(blocks))
            try:
                for scheduler in resident.copy():
                    if scheduler.advance(watchdog.deadline):
                        resident.remove(scheduler)
                        finished += len(scheduler.batch.memory.blocks)
                        watchdog.note_progress()
                if resident and watchdog.is_deadlocked(resident):
                    scheduler = resident[0]
                    raise scheduler.deadlock()
            except FaultError as fault:
                raise fault.explained(scheduler.batch.memory.blocks.start, grid, block, self._sources) from None
            spent = watchdog.progressed - watchdog.began
            left = spent * (len(blocks) / finished - 1) if finished else 0
            if spent > patience / 10 and left > LAUNCH_PATIENCE * patience:
                raise KernelError(
                    f"The launch of {self.entry} is too large to emulate: its {len(blocks):,} blocks would take about "
                    f"{left:,.0f} s more. Use a smaller problem or a GPU."
                )

    def _fill_constants(self, constants: Mapping[str, np.ndarray]) -> None:
        symbols = {readable_name(each.name): each.name for each in self._static if each.space == "const"}
        for name, array in constants.items():
            if name not in symbols:
                raise KernelError(f"There is no __constant__ named {name!r}. There is: {', '.join(symbols) or 'none'}.")
            contents = self._contents[symbols[name]]
            if array.nbytes > contents.size:
                raise KernelError(f"The __constant__ {name} has {contents.size} bytes, too few for {array.nbytes}.")
            contents[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)


def _check_launch(grid: Triple, block: Triple, shared_bytes: int) -> None:
    for name, extents, largest in ("grid", grid, LARGEST_GRID), ("block", block, LARGEST_BLOCK):
        if len(extents) != 3 or not all(1 <= extent <= most for extent, most in zip(extents, largest, strict=True)):
            raise KernelError(f"A {name} must have three extents, from (1, 1, 1) to {largest}, not {extents}.")
    if math.prod(block) > MOST_THREADS:
        raise KernelError(f"A block of {block} has {math.prod(block)} threads. The most is {MOST_THREADS}.")
    if shared_bytes < 0:
        raise KernelError(f"shared_bytes must not be negative, but it is {shared_bytes}.")


def _traced_block(trace: Trace | None, grid: Triple, warps: int) -> int:
    if trace is None:
        return 0
    if not (0 <= trace.warp < warps and all(0 <= at < extent for at, extent in zip(trace.block, grid, strict=True))):
        raise KernelError(
            f"Cannot trace warp {trace.warp} of block {trace.block}: the grid is {grid} and a block has {warps} warps."
        )
    x, y, z = trace.block
    return (z * grid[1] + y) * grid[0] + x
