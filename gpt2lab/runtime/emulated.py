"""The `emulator` device: the same kernels, run as PTX on the CPU."""

import math
import os
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gpt2lab.emulator.analysis.traffic import Counts, Trace
from gpt2lab.emulator.execution.layout import Argument
from gpt2lab.emulator.kernel import EmulatedKernel, Variables
from gpt2lab.emulator.lanes import WARP
from gpt2lab.emulator.tiles import PIECE, MappedArray
from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import read_text
from gpt2lab.limits import owner_of
from gpt2lab.runtime.cards import CARDS, Card, card_named
from gpt2lab.runtime.compiler import FAST_MATH, Kernel, compile_kernel
from gpt2lab.runtime.device import Action, Array, Device, Launch
from gpt2lab.runtime.launch import Extent, TensorMap, checked_launch

_MOST_REGISTERS = 255  # of a thread


class Emulator(Device):
    """Stands for a card, by default an A100: it has that card's limits, and runs the PTX that is compiled for it.

    Counting traffic costs time, so it is a choice. So is `races`, the search for races and undefined values.
    """

    name = "emulator"
    description = "the emulator"
    runs_kernels = True
    card = CARDS["sm_80"]
    capability, multiprocessors, shared_bytes = card.capability, card.multiprocessors, card.block_shared_bytes
    architecture = "compute_80"

    def __init__(
        self, card: Card = card, *, races: bool = False, count: bool = False, trace: Trace | None = None
    ) -> None:
        if card != self.card:
            self.card, self.description = card, f"the emulator of {card.name}"
            self.capability, self.multiprocessors = card.capability, card.multiprocessors
            self.shared_bytes = card.block_shared_bytes
            self.architecture = card.architecture.replace("sm_", "compute_")
        self._races, self._count, self._trace = races, count, trace
        self.counts = Counts()  # of every launch so far
        self.activations: Sequence[Array] = ()  # what the kernel before may still use when a launch starts early
        self._undefined: dict[int, np.ndarray] = {}  # by an allocation's id: bytes whose set bits are undefined in it

    def undefine(self, array: Array) -> None:
        owner = owner_of(array)
        if self._races and id(owner) not in self._undefined:
            self._undefined[id(owner)] = np.zeros(owner.nbytes, np.uint8)
            weakref.finalize(owner, self._undefined.pop, id(owner))
        self._mark(array, 0xFF)

    def write(self, array: Array, host: np.ndarray) -> None:
        super().write(array, host)
        self._mark(array, 0)

    def copy(self, target: Array, source: Array) -> None:
        super().copy(target, source)
        self._mark(target, 0)

    def fill_bytes(self, array: Array, byte: int) -> None:
        super().fill_bytes(array, byte)
        self._mark(array, 0)

    def load(self, kernel: Kernel) -> EmulatedKernel:
        return _load(kernel)

    def prepare(self, launch: Launch) -> Action:
        kernel, arguments = self.load(launch.kernel), emulated_arguments(launch)
        self._check_fit(launch, kernel.static_shared_bytes + launch.shared_bytes)

        def run() -> None:
            passed = enumerate(each.memory if isinstance(each, MappedArray) else each for each in arguments)
            arrays = {number: each for number, each in passed if self.holds(each)}
            undefined = {number: self._undefined_bits(each) for number, each in arrays.items()}
            structs = [number for number, each in enumerate(launch.kernel.parameters) if each.points_to_structs]
            busy = self.activations if launch.kernel.waits_for_previous else ()
            self.counts += kernel.run(
                launch.grid,
                launch.block,
                arguments,
                launch.shared_bytes,
                names=[parameter.name for parameter in launch.kernel.parameters],
                constants=launch.constants,
                undefined={
                    at: bits for at, bits in undefined.items() if bits is not None and (at in structs or bits.any())
                },
                awaited=[at for at, array in arrays.items() if any(np.may_share_memory(array, each) for each in busy)],
                structs=structs,
                multiprocessors=self.multiprocessors,
                races=self._races,
                count=self._count,
                trace=self._trace,
            )

        return run

    def _check_fit(self, launch: Launch, shared_bytes: int) -> None:
        """PTX comes with no report of its static shared memory, so the launcher has not counted that."""
        if shared_bytes > self.shared_bytes:
            raise KernelError(
                f"{launch.kernel.name} needs {shared_bytes:,} bytes of shared memory a block with its static arrays, "
                f"and {self.description} has {self.shared_bytes:,}. Choose smaller tiles or fewer stages."
            )
        if launch.cooperative:
            room = self.card.resident_blocks(_warps(launch), 1, shared_bytes)
            if (blocks := math.prod(launch.grid)) > (most := min(room.values()) * self.multiprocessors):
                raise KernelError(
                    f"{launch.kernel.name} is a cooperative launch, so its {blocks:,} blocks must all run at once, and "
                    f"{self.card.name} holds at most {most:,}. Launch fewer, and let each loop over the work."
                )

    def _undefined_bits(self, array: Array) -> np.ndarray | None:
        bits = self._undefined.get(id(owner_of(array))) if self._undefined else None
        return None if bits is None else bits[self.address(array) :][: array.nbytes]

    def _mark(self, array: Array, byte: int) -> None:
        if (bits := self._undefined_bits(array)) is not None:
            bits[:] = byte


def check_registers(launch: Launch, card: Card) -> None:
    """Only ptxas knows a kernel's registers. It is not asked about a block that fits whatever it answers."""
    kernel, threads = launch.kernel, math.prod(launch.block)
    if card.resident_blocks(_warps(launch), _MOST_REGISTERS, 0)["registers"]:
        return
    source = kernel.sources[kernel.file]
    registers = compile_kernel(source, kernel.name, card.architecture, kernel.file, kernel.defines).registers
    if not card.resident_blocks(_warps(launch), registers, 0)["registers"]:
        raise KernelError(
            f"{kernel.name} takes {registers} registers a thread, too many for a block of {threads:,} on {card.name}. "
            f"Launch fewer threads, or make the compiler use fewer registers with __launch_bounds__({threads})."
        )


def _warps(launch: Launch) -> int:
    return -(-math.prod(launch.block) // WARP)


def emulated_arguments(launch: Launch) -> list[Argument]:
    return [
        MappedArray(each.array, tuple(each.box), each.box[-1] * each.array.itemsize if each.swizzle else PIECE)
        if isinstance(each, TensorMap)
        else each
        for each in launch.arguments
    ]


@lru_cache(maxsize=128)
def _load(kernel: Kernel) -> EmulatedKernel:
    return EmulatedKernel(kernel.ptx, kernel.entry, kernel.sources, _variables_of(kernel.module))


@lru_cache(maxsize=128)
def _variables_of(module: Hashable) -> Variables:
    return {}


def emulate(
    source: str | os.PathLike[str],
    kernel_name: str,
    grid: Extent,
    block: Extent,
    args: Sequence[Any],
    shared_bytes: int = 0,
    constants: Mapping[str, Array] | None = None,
    *,
    fast_math: bool = False,
    gpu: str = "A100",
) -> Counts:
    """Run a kernel of any CUDA source, or of the file at a Path, on the CPU. Returns its memory traffic.

    The NumPy arrays in `args` change in place, and None is a null pointer. `constants` fills __constant__ variables.
    The source is compiled for `gpu`, whose limits apply. An "H100" has TMA, wgmma and clusters, and takes a TensorMap.
    A fault, such as a race or an undefined value, raises a KernelError that names the line and the thread.
    """
    if not isinstance(source, str | os.PathLike) or not isinstance(kernel_name, str):
        raise LabError("emulate takes the CUDA source, as a str or a file's Path, and the kernel's name as a str.")
    if not isinstance(args, Sequence):
        raise LabError(f"args must be a list or tuple of the kernel's arguments, not {type(args).__name__}.")
    if not isinstance(constants, Mapping | None) or not all(
        isinstance(each, np.ndarray | np.generic) for each in (constants or {}).values()
    ):
        raise LabError("constants must be a dict from each __constant__'s name to a NumPy array or scalar of its type.")
    text, file = (source, "source.cu") if isinstance(source, str) else (read_text(source), str(Path(source).absolute()))
    device = Emulator(card_named(gpu), races=True, count=True)
    kernel = device.compile(text, kernel_name, file, {FAST_MATH: 1} if fast_math else {})
    launch = checked_launch(device, kernel, grid, block, args, shared_bytes, constants)
    run = device.prepare(launch)
    check_registers(launch, device.card)
    run()
    return device.counts
