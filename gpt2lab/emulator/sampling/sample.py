"""Samples a launch in two walks.

First come the scouts: a few threads of every block, or of some thousands. They show how the work is spread over the
grid, and which blocks touch the same memory. Then a few whole blocks are walked, one for each amount of work.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpt2lab.emulator.analysis.merging import mark_merged_accesses
from gpt2lab.emulator.execution.layout import Argument, Layout, pack_shared
from gpt2lab.emulator.faults import FaultError, place
from gpt2lab.emulator.instructions.batch import Batch, special_registers
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.instructions.steps import GRID_WORKSPACE, symbols_in
from gpt2lab.emulator.instructions.transfers import space_of
from gpt2lab.emulator.lanes import EVERYONE, WARP, compact, spread
from gpt2lab.emulator.ptx.flow import in_reconverging_order
from gpt2lab.emulator.ptx.parser import parse
from gpt2lab.emulator.ptx.syntax import Instruction, Variable
from gpt2lab.emulator.regions import RESERVED_SHARED
from gpt2lab.emulator.sampling.route import Route
from gpt2lab.emulator.sampling.slicing import Slicer, is_access
from gpt2lab.emulator.sampling.walk import Walk
from gpt2lab.emulator.sampling.watch import SampleWatch, ScoutWatch, Site, Tally, Watch
from gpt2lab.errors import KernelError, NotEmulatedError
from gpt2lab.limits import Triple

_WINDOW = 4096  # of a larger grid, so many consecutive blocks are scouted
_SCATTERED = 512  # and so many more, from all over it
_SCOUTS = 12_288
_SCOUTED_BYTES = 1 << 27  # of their shared and local memory
_STRATA, _LEAST_STRATA = 8, 3
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and fall in step with no period of a grid


@dataclass(frozen=True, kw_only=True)
class Touches:
    """Sectors of global memory, in the order that they were touched. The arrays line up."""

    sites: np.ndarray  # by their place in `Sample.sites`
    sectors: np.ndarray
    steps: np.ndarray  # which access of the walk it was
    blocks: np.ndarray  # counted from the first that was scouted


@dataclass(frozen=True, kw_only=True)
class Sample:
    code: list[list[Instruction]]  # the basic blocks
    successors: list[list[int]]  # of each
    trace: list[int]  # the order in which they ran
    counts: np.ndarray  # how often each warp of each sampled block runs each basic block: (code, blocks, warps)
    shares: np.ndarray  # how many of the grid's blocks each sampled one stands for
    # For each scouted block, in the grid's order: the sampled block that is most like it, and how much more it does.
    likes: np.ndarray
    scales: np.ndarray
    sites: list[Site]
    tallies: list[Tally]  # of each site, for one run of its instruction by one warp
    stages: dict[Instruction, int]  # how many places in shared memory each bulk copy takes turns with
    array_bytes: dict[int, int]  # by the array's address
    of_block: Touches  # by all the threads of one block
    of_grid: Touches  # by the scouts of consecutive blocks
    stands_for: np.ndarray  # for each site, the sectors of the whole launch that one of `of_grid` stands for
    widening: np.ndarray  # the part of that which is due to the threads that were no scouts, and to thinning


class SampledKernel:
    """The kernel `entry` of some PTX. `sources` maps file names to their text."""

    def __init__(self, ptx: str, entry: str, sources: Mapping[str, str]) -> None:
        self._function = function = parse(ptx, entry, sources)
        self._code = in_reconverging_order(function.instructions)
        used = {name for instruction in self._code for name in symbols_in(instruction)}
        declared = [*function.variables.values(), Variable(RESERVED_SHARED, "shared", 288, 8)]
        self._private = [each for each in declared if each.space in ("shared", "local") and each.name in used]
        self._static = [each for each in declared if each.space in ("global", "const")]
        mark_merged_accesses(self._code, pack_shared(self._private)[0])

    def sample(
        self,
        grid: Triple,
        block: Triple,
        arguments: Sequence[Argument],
        shared_bytes: int,
        fill: Callable[[np.ndarray], None],
    ) -> Sample:
        """The arrays may change. `fill` is called with each one whose values a branch or an address may depend on."""
        launch = _Launch(self, grid, block, arguments, shared_bytes)
        slicer = Slicer(self._code, [*launch.layout.targets, *(each.name for each in self._private)])
        routes = [Route(self._code, slicer, slicer.needed(with_data)) for with_data in (False, True)]
        loads = [each for each in routes[1].needed if is_access(each) and space_of(each) in ("global", None)]
        wanted = [slicer.arrays_of(each) for each in loads]
        for parameter, argument in zip(self._function.parameters, arguments, strict=True):
            if isinstance(argument, np.ndarray) and any(parameter.name in names or not names for names in wanted):
                fill(argument)
        with np.errstate(all="ignore"):
            return launch.sample(*routes)


class _Launch:
    def __init__(
        self, kernel: SampledKernel, grid: Triple, block: Triple, arguments: Sequence[Argument], shared_bytes: int
    ) -> None:
        self._kernel, self._grid, self._block = kernel, grid, block
        self._blocks, self._threads = math.prod(grid), math.prod(block)
        self._warps = -(-self._threads // WARP)
        self.layout = layout = Layout()
        layout.add_arguments(kernel._function.parameters, arguments, ())
        contents = {
            each.name: np.frombuffer(bytearray(each.initial.ljust(each.size, b"\0")), np.uint8)
            for each in kernel._static
        }
        layout.add_variables(kernel._static, contents)
        layout.add_grid_workspace(*GRID_WORKSPACE)
        layout.add_private(kernel._private, shared_bytes)

    def sample(self, for_scouts: Route, for_blocks: Route) -> Sample:
        has_private = self._uses_private_memory(for_scouts)
        room = _SCOUTED_BYTES // (has_private * self.layout.private_bytes(self._warps + 1) + 1)
        scouted, window = _scouted_blocks(self._blocks, min(_WINDOW, room))
        count = min(self._warps, max(2, _SCOUTS // len(scouted)))
        scouts = np.unique([*np.linspace(0, self._warps - 1, count).astype(int) * WARP, self._threads - 1])

        shape = len(scouted), len(scouts), 1
        scouting = ScoutWatch(self._memory(shape, has_private), shape, for_scouts.needed)
        whole = 1, self._warps, WARP
        symbols = {
            name: value if value.shape[1:] == (1, 1) else spread(value, whole).take(scouts).reshape(1, -1, 1)
            for name, value in self._symbols(scouted).items()
        }
        first = self._walk(for_scouts, scouting, symbols, EVERYONE)
        work = sum(
            spread(each, shape).sum(axis=(1, 2)) * len(code)
            for each, code in zip(first.counts, for_scouts.blocks, strict=True)
        )
        chosen, likes, scales = _strata(np.asarray(work))

        shape = len(chosen), self._warps, WARP
        shares = np.bincount(likes, scales) * self._blocks / len(likes)
        focus = int(np.bincount(likes, np.asarray(work)).argmax())
        memory = self._memory(shape, self._uses_private_memory(for_blocks))
        watch = SampleWatch(memory, shape, for_blocks.needed, focus, scouts, shares)
        watch.tickets.update({each: [values[chosen] for values in given] for each, given in scouting.tickets.items()})
        existing = compact(np.arange(self._warps * WARP).reshape(1, self._warps, WARP) < self._threads)
        second = self._walk(for_blocks, watch, self._symbols(scouted[chosen]), existing)

        sites = list(watch.tallies)
        home = {each: at for at, code in enumerate(for_blocks.blocks) for each in code}
        tallies = [watch.tallies[site].over(second.studied[home[site.instruction]]) for site in sites]
        widening = watch.widening(sites, tallies) * scouting.thinning
        passed_over = [
            first.counts[at].sum() / max(first.ran[at].sum(), 1) for at in (home[each.instruction] for each in sites)
        ]
        return Sample(
            code=for_blocks.blocks,
            successors=[each.successors for each in for_blocks.stretches],
            trace=second.trace,
            counts=np.array([spread(each, (*shape[:2], 1))[..., 0] for each in second.counts]),
            shares=shares,
            likes=likes,
            scales=scales,
            sites=sites,
            tallies=tallies,
            stages={each: len(places) for each, places in watch.stages.items()},
            array_bytes={each.start: each.size for each in self.layout.regions},
            of_block=_touches(watch, sites, range(1)),
            of_grid=_touches(scouting, sites, window),
            stands_for=widening * passed_over * self._blocks / len(window),
            widening=widening,
        )

    def _uses_private_memory(self, route: Route) -> bool:
        moved = [each for each in route.needed if is_access(each) or (each.name == "st" and each.has("param"))]
        return any(space_of(each) not in ("global", "const") for each in moved)

    def _memory(self, shape: tuple[int, int, int], has_private: bool) -> Memory:
        return Memory(self.layout.regions_for(shape) if has_private else self.layout.regions, range(shape[0]))

    def _symbols(self, blocks: np.ndarray) -> dict[str, np.ndarray]:
        special = special_registers(self._grid, self._block, blocks.tolist(), self._kernel._function.cluster)
        return self.layout.addresses | special

    def _walk(self, route: Route, watch: Watch, symbols: dict[str, np.ndarray], threads: np.ndarray) -> Walk:
        for instruction in route.needed:
            if unknown := symbols_in(instruction) - symbols.keys():
                raise NotEmulatedError(f"The emulator does not support {min(unknown)} (at {place(instruction)}).")
        batch = Batch(watch.shape, self._kernel._function.register_count, symbols, watch)  # type: ignore[arg-type]
        walk = Walk(route, batch, watch)
        try:
            walk.run(threads)
        except FaultError as fault:
            raise KernelError(f"{fault.kind.capitalize()}: {fault.detail}") from None
        return walk


def _scouted_blocks(blocks: int, most: int) -> tuple[np.ndarray, range]:
    """Their numbers, in order, and the places among them of some that are consecutive."""
    if blocks <= most + _SCATTERED:
        return np.arange(blocks), range(blocks)
    window = np.arange(most) + (blocks - most) // 2 // most * most
    numbers = np.union1d(window, (np.arange(_SCATTERED) * _GOLDEN % 1 * blocks).astype(int))
    first = int(np.searchsorted(numbers, window[0]))
    return numbers, range(first, first + most)


def _strata(work: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A block for each amount of work, and for every block which of those it is like, and how much more it does."""
    amounts, likes = np.unique(work, return_inverse=True)
    if len(amounts) > _STRATA:
        likes = np.unique(likes * _STRATA // len(amounts), return_inverse=True)[1]
    elif len(amounts) == 1:  # blocks with equal work may yet differ in how their addresses are aligned
        likes = np.arange(len(work)) * min(len(work), _LEAST_STRATA) // len(work)
    members = [np.flatnonzero(likes == stratum) for stratum in range(likes.max() + 1)]
    chosen = np.array([each[np.argsort(work[each], kind="stable")[len(each) // 2]] for each in members])
    return chosen, likes, work / work[chosen][likes]


def _touches(watch: Watch, sites: list[Site], blocks: range) -> Touches:
    places = np.array([sites.index(site) if site in sites else -1 for site in watch.sites] or [-1])
    steps, numbers, rows, sectors = zip(*watch.touches, strict=True) if watch.touches else ((), (), (), ())
    lengths, none = [len(each) for each in sectors], np.zeros(0, int)
    at, block = places[np.repeat(numbers, lengths).astype(int)], np.concatenate([none, *rows]) - blocks.start
    kept = (at >= 0) & (block >= 0) & (block < len(blocks))
    step = np.repeat(steps, lengths).astype(int)
    return Touches(sites=at[kept], sectors=np.concatenate([none, *sectors])[kept], steps=step[kept], blocks=block[kept])
