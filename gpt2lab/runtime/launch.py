"""The one checked launcher, which refuses whatever a kernel would misread, and the tensor maps that it can pass."""

import ctypes
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpt2lab.errors import KernelError
from gpt2lab.limits import LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS, Triple
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.device import Array, Device, Launch
from gpt2lab.runtime.signature import Parameter

_BYTES = 128  # of an encoded map
_GRANULE = 16  # the copy engine moves pieces of this many bytes
_LONGEST_SIDE = 256
_SWIZZLES = (32, 64, 128)
_MAPPED_TYPES = "float16", "float32", "float64", "uint8", "uint16", "int32", "uint32", "int64", "uint64"
# Python's own types come first, because a test for an abstract class is many times slower.
_WHOLE_NUMBERS = (int, Integral, np.bool_)
_NUMBERS: tuple[type, ...] = (int, float, Real, np.bool_)

Sizes = tuple[int, ...]


class ArgumentError(KernelError):
    """A kernel's parameters do not fit the arguments of its launch."""


@dataclass(eq=False, slots=True)
class TensorMap:
    """An argument for a kernel's parameter `const __grid_constant__ TensorMap`, or `CUtensorMap`.

    In the emulator the parameter may also be a pointer to one.

    `array` may be any view whose last axis is contiguous. `box` is the shape of a tile, in the same order of axes. In
    shared memory the rows of a tile are swizzled over their whole width, which is 32, 64 or 128 bytes. With
    `swizzle=False` they lie there as they are, and may have any multiple of 16 bytes.
    """

    array: Array
    box: tuple[int, ...]
    swizzle: bool = True

    def check(self, device: Device) -> None:
        """Raises a ValueError that ends a sentence about the parameter."""
        array = self.array
        if not device.holds(array) or array.dtype not in map(np.dtype, _MAPPED_TYPES):
            raise ValueError(f"must map an array on {device.name}, of one of {', '.join(_MAPPED_TYPES)}")
        if not isinstance(self.box, (tuple, list)) or not all(isinstance(side, _WHOLE_NUMBERS) for side in self.box):
            raise ValueError(f"needs a box that is a tuple of whole numbers, not {self.box!r}")
        if not isinstance(self.swizzle, bool):
            raise ValueError(f"takes True or False for swizzle, whose width is a row of the box, not {self.swizzle!r}")
        _check_map(*self._form, device.address(array) % _GRANULE)

    def encode(self, address: int) -> bytes:
        """The bytes that the kernel is given."""
        return _encode_map(*self._form, address)

    @property
    def _form(self) -> tuple[Sizes, Sizes, np.dtype, Sizes, bool]:
        return self.array.shape, self.array.strides, self.array.dtype, tuple(self.box), self.swizzle


@lru_cache(maxsize=1024)  # layers and passes repeat their maps
def _check_map(shape: Sizes, strides: Sizes, dtype: np.dtype, box: Sizes, swizzle: bool, address: int) -> None:
    itemsize = dtype.itemsize
    if not 2 <= len(shape) == len(box) <= 5:
        raise ValueError(f"must map 2 to 5 axes, each with a side of the box: not {shape} and {box}")
    row_fits = box[-1] * itemsize in _SWIZZLES if swizzle else box[-1] * itemsize % _GRANULE == 0
    if not all(1 <= side <= _LONGEST_SIDE for side in box) or not row_fits:
        rows = "32, 64 or 128" if swizzle else f"a multiple of {_GRANULE}"
        raise ValueError(f"needs a box with sides up to 256 and rows of {rows} bytes, not {box}")
    if 0 in shape or min(_outer_strides(shape, strides)) < 0:
        raise ValueError("must map an array that is neither empty nor reversed")
    if strides[-1] != itemsize and shape[-1] > 1:
        raise ValueError("must map an array whose last axis is contiguous")
    if any(number % _GRANULE for number in (address, *_outer_strides(shape, strides))):
        raise ValueError(f"must map an array whose rows all start at a multiple of {_GRANULE} bytes")


@lru_cache(maxsize=4096)
def _encode_map(shape: Sizes, strides: Sizes, dtype: np.dtype, box: Sizes, swizzle: bool, address: int) -> bytes:
    """The driver counts axes from the innermost."""
    from cuda.bindings import driver

    row_bytes = box[-1] * dtype.itemsize
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.name.upper()}"),
        len(box),
        address,
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in reversed(_outer_strides(shape, strides))],
        [driver.cuuint32_t(side) for side in reversed(box)],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{row_bytes}B' if swizzle else 'NONE'}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
    )
    if status != 0:
        raise KernelError(f"The driver refused tiles of {box} in an array of {shape}: {status.name}.")
    return ctypes.string_at(encoded.getPtr(), _BYTES)


def _outer_strides(shape: Sizes, strides: Sizes) -> list[int]:
    """Of all axes but the last. An axis of one element may have any stride, so it gets one that is allowed."""
    pairs = zip(shape[:-1], strides[:-1], strict=True)
    return [stride if size > 1 else _GRANULE * max(1, stride // _GRANULE) for size, stride in pairs]


Extent = int | Sequence[int]


def checked_launch(
    device: Device,
    kernel: Kernel,
    grid: Extent,
    block: Extent,
    arguments: Sequence[Any],
    shared_bytes: int = 0,
    constants: Mapping[str, Array] | None = None,
    alignment: int = 1,
    cooperative: bool = False,
    overlap: bool = False,
) -> Launch:
    """`alignment` is what the kernel needs of every array, where that is more than its pointer types say.

    With `overlap`, it starts early if the kernel waits by itself for the one before it.
    """
    blocks = _triple(kernel, "grid", grid, LARGEST_GRID)
    threads = _triple(kernel, "block", block, LARGEST_BLOCK)
    if math.prod(threads) > MOST_THREADS:
        raise KernelError(f"{kernel.name}: a block of {math.prod(threads)} threads is more than {MOST_THREADS}.")
    if not isinstance(shared_bytes, _WHOLE_NUMBERS) or shared_bytes < 0:
        raise KernelError(f"{kernel.name}: shared_bytes must be a whole number of 0 or more, not {shared_bytes!r}.")
    if (needed := shared_bytes + kernel.static_shared_bytes) > device.shared_bytes:
        raise KernelError(
            f"{kernel.name} needs {needed:,} bytes of shared memory a block, and {device.description} has "
            f"{device.shared_bytes:,}. Choose smaller tiles or fewer stages."
        )
    # A kernel that is only listed has no known parameters.
    checked = _arguments(device, kernel, arguments, alignment) if kernel.ptx else tuple(arguments)
    overlaps = overlap and kernel.waits_for_previous
    cooperative = cooperative or kernel.syncs_grid
    return Launch(kernel, blocks, threads, checked, int(shared_bytes), dict(constants or {}), cooperative, overlaps)


def _arguments(device: Device, kernel: Kernel, arguments: Sequence[Any], alignment: int) -> tuple[Any, ...]:
    if len(arguments) != len(kernel.parameters):
        names = ", ".join(parameter.name for parameter in kernel.parameters)
        raise ArgumentError(f"{kernel.name}({names}) takes {len(kernel.parameters)} arguments, not {len(arguments)}.")

    checked: list[Any] = []
    for parameter, value in zip(kernel.parameters, arguments, strict=True):
        try:
            if parameter.pointer and value is None:
                checked.append(np.uint64(0))
            elif isinstance(value, TensorMap) and parameter.dtype is None:
                if parameter.pointer and device.name == "cuda":
                    raise ValueError("is a pointer. On a GPU the lab passes a map as `const __grid_constant__`")
                value.check(device)
                checked.append(value)
            elif parameter.pointer:
                checked.append(_array(device, parameter, value, alignment))
            else:
                checked.append(_scalar(parameter, value))
        except ValueError as error:
            raise ArgumentError(f"{kernel.name}: {parameter.name} {error}.") from None
    return tuple(checked)


def _triple(kernel: Kernel, what: str, extent: Extent, largest: Triple) -> Triple:
    if type(extent) is int and 1 <= extent <= largest[0]:
        return extent, 1, 1
    try:
        sizes = list(map(operator.index, extent if isinstance(extent, (tuple, Sequence)) else [extent]))
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise KernelError(f"{kernel.name}: the {what} must be one to three whole numbers, not {extent!r}.")
    x, y, z = [*sizes, 1, 1][:3]
    if not (1 <= x <= largest[0] and 1 <= y <= largest[1] and 1 <= z <= largest[2]):
        raise KernelError(f"{kernel.name}: the {what} {(x, y, z)} is not between (1, 1, 1) and {largest}.")
    return x, y, z


def _array(device: Device, parameter: Parameter, value: Any, alignment: int) -> Array:
    if not device.holds(value):
        raise ValueError(f"must be an array on {device.name}, not {type(value).__module__}.{type(value).__name__}")
    if parameter.dtype is not None and value.dtype != parameter.dtype:
        raise ValueError(f"points to {parameter.dtype}, but the array holds {value.dtype}")
    if not value.flags.c_contiguous:
        raise ValueError("must be contiguous, but the array is transposed or sliced: pass a copy")
    needed = max(parameter.alignment, alignment)
    if offset := device.address(value) % needed:
        raise ValueError(f"must start at a multiple of {needed} bytes, but the array starts {offset} past one")
    return value


def _scalar(parameter: Parameter, value: Any) -> np.generic:
    dtype = parameter.dtype
    if dtype is None:
        if not isinstance(value, np.generic):
            raise ValueError(
                "is a struct or an enum: pass a NumPy scalar with its bytes, or for a map pass a TensorMap"
            )
        return value
    if not isinstance(value, _NUMBERS):
        raise ValueError(f"must be a number ({dtype}), not {type(value).__name__}")
    return _integer(dtype, value) if dtype.kind in "iu" else dtype.type(value)


@lru_cache(maxsize=1024, typed=True)
def _integer(dtype: np.dtype, value: Any) -> np.generic:
    if not isinstance(value, _WHOLE_NUMBERS):
        raise ValueError(f"must be a whole number ({dtype}), not {value!r}")
    limits = np.iinfo(dtype)
    if not limits.min <= int(value) <= limits.max:
        raise ValueError(f"is {value}, which is outside the range of {dtype}")
    return dtype.type(value)
