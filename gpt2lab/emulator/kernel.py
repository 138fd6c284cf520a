"""A kernel that runs on the CPU: the emulator's one entrance."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from gpt2lab.emulator.analysis.merging import mark_merged_accesses
from gpt2lab.emulator.analysis.traffic import Counts, Trace, TrafficCounter
from gpt2lab.emulator.cluster import MOST_BLOCKS, block_number
from gpt2lab.emulator.execution.checker import Checker
from gpt2lab.emulator.execution.grid import Grid
from gpt2lab.emulator.execution.layout import Argument, Layout, check_static_sizes, pack_shared, readable_name
from gpt2lab.emulator.faults import Finding
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.instructions.steps import GRID_WORKSPACE, prepare, symbols_in
from gpt2lab.emulator.ptx.parser import parse
from gpt2lab.emulator.ptx.syntax import Variable
from gpt2lab.emulator.regions import RESERVED_SHARED, Region
from gpt2lab.errors import KernelError
from gpt2lab.limits import LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS, Triple

Variables = dict[str, np.ndarray]

_RESERVED = Variable(name=RESERVED_SHARED, space="shared", size=288, alignment=8)


class EmulatedKernel:
    """The kernel `entry` of some PTX. `sources` maps file names to their text, for messages and per-line counts.

    Its `__device__` and `__constant__` variables keep their values from one launch to the next, until one faults.
    Kernels that are given the same dict of `variables` share them.
    """

    def __init__(self, ptx: str, entry: str, sources: Mapping[str, str], variables: Variables | None = None) -> None:
        self.entry = entry
        self._sources = dict(sources)
        self._function = parse(ptx, entry, self._sources)
        self._function.variables[_RESERVED.name] = _RESERVED
        self._steps = prepare(self._function)
        self._code = [step.instruction for step in self._steps]
        used = {name for instruction in self._code for name in symbols_in(instruction)}
        declared = self._function.variables.values()
        self._private = [each for each in declared if each.space in ("shared", "local") and each.name in used]
        self._static = [each for each in declared if each.space in ("global", "const")]
        check_static_sizes([each for each in self._private + self._static if each is not _RESERVED])
        self._syncs_grid = not used.isdisjoint(GRID_WORKSPACE)
        self._variables = {} if variables is None else variables
        self._has_marked_merges = False  # only counts need them, and a long kernel takes a while

    @property
    def static_shared_bytes(self) -> int:
        return pack_shared([each for each in self._private if each is not _RESERVED])[1]

    def run(
        self,
        grid: Triple,
        block: Triple,
        args: Sequence[Argument],
        shared_bytes: int = 0,
        *,
        names: Sequence[str] = (),
        constants: Mapping[str, np.ndarray] | None = None,
        undefined: Mapping[int, np.ndarray] | None = None,
        awaited: Collection[int] = (),
        structs: Collection[int] = (),
        multiprocessors: int = 1,
        races: bool = True,
        count: bool = True,
        trace: Trace | None = None,
        patience: float = 10.0,
    ) -> Counts:
        """Launch the kernel. Arrays change in place. With `count=False` and no `trace`, the counts are all zero.

        `names` are what messages and traces call the arguments, as PTX keeps no names.
        `races` turns on the search for races, for skipped barriers and for undefined values.
        `undefined` has, by the number of an argument, bytes whose set bits are undefined in it. Stores clear them.
        `awaited` are the numbers of the arguments that the launch before uses, until a griddepcontrol.wait.
        `structs` are the numbers of the arrays of structs, whose padding may be undefined.
        `patience` is how many seconds of CPU time a loop may run without getting anywhere before it counts as endless.
        """
        self._check_launch(grid, block, shared_bytes)
        for each in self._static:
            if each.name not in self._variables:
                self._variables[each.name] = np.zeros(each.size, np.uint8)
                self._variables[each.name][: len(each.initial)] = np.frombuffer(each.initial, np.uint8)
        self._fill_constants(constants or {})
        layout = Layout()
        layout.add_arguments(self._function.parameters, args, names, structs)
        layout.add_variables(self._static, self._variables)
        if self._syncs_grid:
            layout.add_grid_workspace(*GRID_WORKSPACE)
        layout.add_private(self._private, shared_bytes)
        registers, cluster = self._function.register_count, self._function.cluster
        launch = Grid(
            name=self.entry,
            grid=grid,
            block=block,
            layout=layout,
            register_count=registers,
            patience=patience,
            multiprocessors=multiprocessors,
            cluster=cluster,
        )
        traffic = self._traffic_counter(grid, launch.warps, trace) if count or trace else None

        def target_of(number: int) -> Region:
            return layout.targets[self._function.parameters[number].name]

        arrays = {each: np.zeros(each.size, np.uint8) for each in layout.regions if races and each.holds_structs}
        arrays |= {target_of(at): bits for at, bits in (undefined or {}).items()}
        try:
            with np.errstate(all="ignore"):
                if races:
                    ending = self._checker.run(launch, arrays, set(map(target_of, awaited)), traffic)
                else:
                    ending = launch.run(self._steps, partial(Memory, traffic=traffic, cluster=math.prod(cluster)))
            if ending:
                raise ending
        except BaseException as error:
            self._variables.clear()  # as a GPU that has faulted starts afresh
            if isinstance(error, Finding):
                raise error.explained(grid, block, self._sources, cluster) from None
            raise
        return traffic.counts() if traffic else Counts()

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self._steps, math.prod(self._function.cluster), self._function.most_registers, self._sources)

    def _traffic_counter(self, grid: Triple, warps: int, trace: Trace | None) -> TrafficCounter:
        if not self._has_marked_merges:
            mark_merged_accesses(self._code, pack_shared(self._private)[0])
            self._has_marked_merges = True
        return TrafficCounter(warps, trace, _traced_block(trace, grid, self._function.cluster, warps))

    def _fill_constants(self, constants: Mapping[str, np.ndarray]) -> None:
        symbols = {readable_name(each.name): each.name for each in self._static if each.space == "const"}
        for name, array in constants.items():
            if name not in symbols:
                raise KernelError(f"There is no __constant__ named {name!r}. There is: {', '.join(symbols) or 'none'}.")
            contents = self._variables[symbols[name]]
            if array.nbytes > contents.size:
                raise KernelError(f"The __constant__ {name} has {contents.size} bytes, too few for {array.nbytes}.")
            contents[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)

    def _check_launch(self, grid: Triple, block: Triple, shared_bytes: int) -> None:
        for name, extents, largest in ("grid", grid, LARGEST_GRID), ("block", block, LARGEST_BLOCK):
            if len(extents) != 3 or not all(1 <= each <= most for each, most in zip(extents, largest, strict=True)):
                raise KernelError(f"A {name} must have three extents, from (1, 1, 1) to {largest}, not {extents}.")
        threads, bound = math.prod(block), self._function.most_threads
        if threads > MOST_THREADS:
            raise KernelError(f"A block of {block} has {threads} threads. The most is {MOST_THREADS}.")
        if bound and threads > bound:
            raise KernelError(
                f"A block of {threads} threads is more than the {bound} that the kernel's __launch_bounds__ allow, so "
                "a GPU refuses the launch. Launch fewer threads, or raise the bound."
            )
        cluster = self._function.cluster
        if math.prod(cluster) > MOST_BLOCKS:
            raise KernelError(f"A cluster of {cluster} has {math.prod(cluster)} blocks. The most is {MOST_BLOCKS}.")
        if any(extent % size for extent, size in zip(grid, cluster, strict=True)):
            raise KernelError(f"A grid of {grid} does not hold whole clusters of {cluster}, so a GPU refuses it.")
        if shared_bytes < 0:
            raise KernelError(f"shared_bytes must not be negative, but it is {shared_bytes}.")


def _traced_block(trace: Trace | None, grid: Triple, cluster: Triple, warps: int) -> int:
    if trace is None:
        return 0
    if not (0 <= trace.warp < warps and all(0 <= at < extent for at, extent in zip(trace.block, grid, strict=True))):
        raise KernelError(
            f"Cannot trace warp {trace.warp} of block {trace.block}: the grid is {grid} and a block has {warps} warps."
        )
    return block_number(trace.block, grid, cluster)
