"""Follows a kernel in the emulator: which lane touches which sector or bank, and which thread writes each output."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt2lab.emulator.analysis.traffic import Counts, TileCopy, Trace, WarpAccess
from gpt2lab.emulator.writers import WatchedKernel
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import ShapeLike, teaching_case
from gpt2lab.ops.call import emulator_for
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.op import is_whole
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.cards import Card, card_named
from gpt2lab.runtime.device import Array, Launch
from gpt2lab.runtime.emulated import Emulator, emulated_arguments
from gpt2lab.runtime.launch import TensorMap
from gpt2lab.runtime.program import Program


@dataclass(frozen=True, kw_only=True)
class WarpTrace:
    """The memory instructions of one warp, in the order that they ran: at most 256 from each launch."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    block: tuple[int, int, int]
    warp: int
    accesses: tuple[WarpAccess, ...]
    tiles: tuple[TileCopy, ...] = ()  # that the copy engine has moved to or from the warp's block
    origin: str = "emulated"


def trace(
    variant: Variant,
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    alignment: int | None = None,
    block: int | Sequence[int] = 0,
    warp: int = 0,
    file: str | None = None,
    line: int | None = None,
    gpu: str | None = None,
) -> WarpTrace:
    """Follow one warp of one block through the emulator, by default at the op's teaching shape.

    `file`, such as "matmul/naive.cu", and `line` keep the accesses of one place, with those of helpers called there.
    `gpu`, such as "H100", is the card to compile for. By default it is one that the variant runs on.
    """
    case = teaching_case(variant, shape, precision, alignment)
    indices = list(block) if isinstance(block, Sequence) else [block]
    if not 1 <= len(indices) <= 3 or not all(is_whole(index, 0) for index in [*indices, warp]):
        raise LabError(f"block must be one to three indices and warp one, each 0 or more, not {block!r} and {warp!r}.")
    if line is not None and not is_whole(line, 1):
        raise LabError(f"line must be a whole number of 1 or more, not {line!r}.")
    x, y, z = (int(index) for index in [*indices, 0, 0][:3])
    wanted = Trace((x, y, z), int(warp), file, line)

    program = Program(emulator_for(variant) if gpu is None else Emulator(card_named(gpu)), case.alignment)
    arrays = case.add_to(program)
    launches = program.launches
    files = sorted({name for launch in launches for name in launch.kernel.sources})
    if file is not None and file not in files:
        raise LabError(f"{variant.op}/{variant.name} has no file {file!r}. Choose from: {', '.join(files)}.")
    if not any(_has_warp(launch, wanted) for launch in launches):
        sizes = "; ".join(f"a grid of {launch.grid} blocks of {launch.block} threads" for launch in launches)
        raise LabError(f"There is no warp {warp} of block {wanted.block} in {sizes}.")

    accesses: list[WarpAccess] = []
    tiles: list[TileCopy] = []
    for step in program.steps:
        if step.launch and _has_warp(step.launch, wanted):
            names = _array_names(step.launch, arrays)
            found = _traced(step.launch, wanted, program.device.card)
            accesses += [dataclasses.replace(each, array=names.get(each.array, each.array)) for each in found.accesses]
            tiles += [dataclasses.replace(each, array=names.get(each.array, each.array)) for each in found.tiles]
        else:
            step.run()
    return WarpTrace(
        **case.identity, block=wanted.block, warp=wanted.warp, accesses=tuple(accesses), tiles=tuple(tiles)
    )


def _has_warp(launch: Launch, wanted: Trace) -> bool:
    x, y, z = launch.block
    return 32 * wanted.warp < x * y * z and all(at < size for at, size in zip(wanted.block, launch.grid, strict=True))


def _traced(launch: Launch, wanted: Trace, card: Card) -> Counts:
    device = Emulator(card, trace=wanted)
    device.prepare(launch)()
    return device.counts


def _array_names(launch: Launch, arrays: Mapping[str, Array]) -> dict[str, str]:
    """From the kernel's name for each array to the op's. Scratch memory keeps the kernel's."""
    names = {id(array): name for name, array in arrays.items()}
    pairs = zip(launch.arguments, launch.kernel.parameters, strict=True)
    return {parameter.name: names.get(id(value), parameter.name) for value, parameter in pairs}


@dataclass(frozen=True, kw_only=True, eq=False)
class Writers:
    """Both arrays have y's shape, and hold -1 where nothing was written. Numbers run along x first, then y, then z."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    blocks: np.ndarray
    threads: np.ndarray  # within the block
    origin: str = "emulated"


def writers(variant: Variant, *, shape: ShapeLike | None = None, precision: str | None = None) -> Writers:
    """Watch the stores of a matmul or matvec in the emulator, by default at the op's teaching shape."""
    name = f"{op_of(variant).name}/{variant.name}"
    if variant.op not in ("matmul", "matvec"):
        raise LabError(f"{name} is not a linear layer. Choose a variant of matmul or matvec.")
    case = teaching_case(variant, shape, precision)
    program = Program(emulator_for(variant))
    y = case.add_to(program)["y"]
    launch = program.steps[0].launch
    if len(program.steps) > 1 or launch is None:
        raise LabError(f"{case} takes several launches, whose blocks have no one order. Choose one that takes one.")
    argument = next((index for index, each in enumerate(launch.arguments) if _is_all_of(each, y)), None)
    if argument is None:
        raise LabError(f"The kernel of {name} is not given the whole of y. Pass call.y to it.")
    kernel = WatchedKernel(launch.kernel.ptx, launch.kernel.entry, launch.kernel.sources)
    blocks, threads = kernel.writers(
        launch.grid, launch.block, emulated_arguments(launch), launch.shared_bytes, argument
    )
    return Writers(**case.identity, blocks=blocks.reshape(y.shape), threads=threads.reshape(y.shape))


def _is_all_of(argument: Any, array: np.ndarray) -> bool:
    argument = argument.array if isinstance(argument, TensorMap) else argument
    return isinstance(argument, np.ndarray) and argument.size == array.size and np.may_share_memory(argument, array)
