"""A list of launches, checked once and then run any number of times."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.runtime._compiler import Defines, Kernel, compile_kernel
from gpt2lab.runtime._device import Action, Array, Device
from gpt2lab.runtime._launch import Launch


@dataclass(frozen=True)
class Step:
    label: str  # such as "qkv: matmul/pipelined"
    run: Action
    launch: Launch | None = None  # None for a copy, a NumPy reference or a library's call


class Program:
    """Ops add their steps to a program, and take their activations from it.

    With an `alignment`, each activation starts at an odd multiple of that many bytes: so aligned, and no better.
    With `overlap`, a kernel that waits by itself for the one before it starts early: programmatic dependent launch.
    """

    def __init__(self, device: Device, alignment: int | None = None, overlap: bool = False) -> None:
        self.device, self._overlap = device, overlap
        self.steps: list[Step] = []
        self._offset = alignment or 0
        self._buffers: dict[tuple[str, tuple[int, ...], np.dtype], Array] = {}
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def kernel(self, source: str, name: str, file: str, defines: Defines) -> Kernel:
        """Compiled for the device. Every layer asks for the same kernels, so their headers are looked at only once."""
        key = source, name, file, *defines.items()
        if key not in self._kernels:
            self._kernels[key] = compile_kernel(source, name, self.device.architecture, file, defines)
        return self._kernels[key]

    def buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False) -> Array:
        """The same name and shape give the same array again, so every layer works in the same memory.

        `zeroed` clears it once, now, and not before each run.
        """
        key = name, shape, np.dtype(dtype)
        if key not in self._buffers:
            self._buffers[key] = self.allocate(shape, dtype)
            if zeroed:
                self.device.fill_bytes(self._buffers[key], 0)
        return self._buffers[key]

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self.device.empty((self._offset + size,), np.uint8)
        return memory[self._offset :].view(dtype).reshape(shape)

    @property
    def buffer_bytes(self) -> int:
        return sum(array.nbytes for array in self._buffers.values())

    def add(self, label: str, run: Action) -> None:
        self.steps.append(Step(label, self.device.labelled(label, run)))

    def add_launch(self, label: str, launch: Launch) -> None:
        if self._overlap and launch.kernel.waits_for_previous:
            launch = dataclasses.replace(launch, overlaps=True)
        self.steps.append(Step(label, self.device.labelled(label, self.device.prepare(launch)), launch))

    def run(self) -> None:
        with self.device.current():
            for step in self.steps:
                step.run()
