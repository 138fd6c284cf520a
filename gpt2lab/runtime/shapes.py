"""A device that has only shapes. It stands in for a real one wherever launches are listed and not run."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.runtime.cards import CARDS, Card, card_for
from gpt2lab.runtime.compiler import Defines, Kernel
from gpt2lab.runtime.device import Action, Array, Device, Launch

# What `like` copies: all that a planner or a launch function may ask of a device.
_TRAITS = (
    *("description", "architecture", "capability", "multiprocessors", "shared_bytes", "peak_bytes_a_cycle"),
    *("runs_kernels", "has_graphs", "has_libraries", "why_no_overlap"),
)


@dataclass(frozen=True, eq=False)
class ShapeArray:
    """An array with no memory and no values. It can be sliced, reshaped and viewed as another dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    address: int  # counted from the start of its allocation
    allocation: object  # the same for all the views of one array

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: DTypeLike, address: int, allocation: object) -> Self:
        strides = tuple(np.dtype(dtype).itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), np.dtype(dtype), strides, address, allocation)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> SimpleNamespace:
        packed = self.contiguous(self.shape, self.dtype, 0, None).strides
        axes = zip(self.shape, self.strides, packed, strict=True)
        return SimpleNamespace(c_contiguous=all(size == 1 or stride == wanted for size, stride, wanted in axes))

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Self:
        parts = list(index) if isinstance(index, tuple) else [index]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        parts += [slice(None)] * (self.ndim - len(parts))
        shape, strides, address = [], [], self.address
        for size, stride, part in zip(self.shape, self.strides, parts, strict=True):
            if isinstance(part, slice):
                picked = range(size)[part]
                shape.append(len(picked))
                strides.append(stride * picked.step)
                address += stride * picked.start
            else:
                address += stride * range(size)[part]
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides), address=address)

    def reshape(self, *shape: Any) -> Self:
        """As in NumPy, an array that is not contiguous gives a copy."""
        sizes = np.broadcast_to(np.empty((), bool), self.size).reshape(*shape).shape  # NumPy works out a -1
        place = (self.address, self.allocation) if self.flags.c_contiguous else (0, object())
        return self.contiguous(sizes, self.dtype, *place)

    def ravel(self) -> Self:
        return self.reshape(-1)

    def view(self, dtype: DTypeLike) -> Self:
        new = np.dtype(dtype)
        shape = *self.shape[:-1], self.shape[-1] * self.itemsize // new.itemsize
        return dataclasses.replace(self, shape=shape, dtype=new, strides=(*self.strides[:-1], new.itemsize))


class ShapeDevice(Device):
    """It has a card's limits, and its arrays have no memory. A step does nothing, and a download gives zeros.

    `card` is a Card, or an architecture such as "sm_90a". Only with `compiles` are kernels compiled, and their
    arguments checked. Without it, listing launches is quick and needs no NVRTC.
    """

    name = "shapes"
    runs_kernels = has_graphs = has_libraries = True
    has_values = False

    def __init__(self, card: Card | str, *, compiles: bool = False) -> None:
        self.card = card if isinstance(card, Card) else card_for(card)
        self.compiles = compiles
        self.architecture, self.description = self.card.architecture, self.card.name
        self.capability, self.multiprocessors = self.card.capability, self.card.multiprocessors
        self.shared_bytes = self.card.block_shared_bytes

    @classmethod
    def like(cls, device: Device, *, compiles: bool = False) -> Self:
        """A stand-in for any device, for which a model chooses the same kernels."""
        twin = cls(getattr(device, "card", CARDS["sm_80"]), compiles=compiles)
        for trait in _TRAITS:
            setattr(twin, trait, getattr(device, trait))
        return twin

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return ShapeArray.contiguous(shape, dtype, 0, object())

    def write(self, array: Array, host: np.ndarray) -> None:
        pass

    def read(self, host: np.ndarray, array: Array) -> None:
        host[...] = 0

    def copy(self, target: Array, source: Array) -> None:
        pass

    def fill_bytes(self, array: Array, byte: int) -> None:
        pass

    def holds(self, value: object) -> bool:
        """A NumPy array has a shape too, so it may be passed to a launch."""
        return isinstance(value, ShapeArray | np.ndarray)

    def address(self, array: Array) -> int:
        return array.address if isinstance(array, ShapeArray) else super().address(array)

    def compile(self, source: str, name: str, file: str, defines: Defines) -> Kernel:
        if self.compiles:
            return super().compile(source, name, file, defines)
        return Kernel(name=name, file=file, defines=dict(defines), sources={file: source})

    def prepare(self, launch: Launch) -> Action:
        return _do_nothing

    def prepare_library_call(self, prepare: Callable[[Device], Action]) -> Action:
        return _do_nothing


def _do_nothing() -> None:
    pass
