"""A list of launches, checked once and then run any number of times."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.runtime.compiler import Defines, Kernel
from gpt2lab.runtime.device import Action, Array, Device, Launch
from gpt2lab.runtime.headers import Watched, looking_once


@dataclass(eq=False, slots=True)
class OpUse:
    """One use of an op in a program. It may take several steps."""

    role: str  # such as "qkv"
    op: str
    variant: Any  # a Variant, or None for the op's NumPy reference
    shape: Mapping[str, Any]
    precision: str
    within: "OpUse | None" = None  # the op that it is a part of, as a softmax may be of attention

    @property
    def label(self) -> str:
        return f"{self.role}: {self.op}/{self.variant.name if self.variant else 'numpy'}"


class Step(NamedTuple):
    label: str  # such as "qkv: matmul/pipelined"
    run: Action
    launch: Launch | None = None  # None for a copy, a NumPy reference or a library's call
    use: OpUse | None = None  # None for a step that belongs to no op


class Program:
    """Ops add their steps to a program, and take their activations from it.

    With an `alignment`, each activation starts at an odd multiple of that many bytes: so aligned, and no better.
    With `overlap`, a kernel that waits by itself for the one before it starts early: programmatic dependent launch.
    """

    def __init__(self, device: Device, alignment: int | None = None, overlap: bool = False) -> None:
        self.device, self.overlap = device, overlap
        self.steps: list[Step] = []
        self.checked: set[tuple[object, ...]] = set()  # variants and shapes that have been checked: layers repeat them
        self._offset = alignment or 0
        self._buffers: dict[tuple[str, tuple[int, ...], np.dtype], Array] = {}
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._unchanged_headers: set[Watched] = set()

    def kernel(self, source: str, name: str, file: str, defines: Defines) -> Kernel:
        """Compiled for the device. Every layer asks for the same kernels, and each header is looked at only once."""
        key = source, name, file, *defines.items()
        if key not in self._kernels:
            with looking_once(self._unchanged_headers):
                self._kernels[key] = self.device.compile(source, name, file, defines)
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

    @property
    def uses(self) -> list[OpUse]:
        """The ops that the steps come from, in order."""
        return list(dict.fromkeys(step.use for step in self.steps if step.use))

    @property
    def launches(self) -> list[Launch]:
        return [step.launch for step in self.steps if step.launch]

    def add(self, label: str, run: Action, use: OpUse | None = None) -> None:
        self.steps.append(Step(label, self.device.labelled(label, run), None, use))

    def add_launch(self, label: str, launch: Launch, use: OpUse | None = None) -> None:
        if self.overlap and launch.kernel.waits_for_previous and not launch.overlaps:
            launch = dataclasses.replace(launch, overlaps=True)
        self.steps.append(Step(label, self.device.labelled(label, self.device.prepare(launch)), launch, use))

    def run(self) -> None:
        with self.device.current():
            for step in self.steps:
                step.run()
