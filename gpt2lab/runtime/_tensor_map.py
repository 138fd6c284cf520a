"""A tensor map: how Hopper's copy engine, the TMA, finds a tile of an array."""

import ctypes
from dataclasses import dataclass

import numpy as np

from gpt2lab._errors import KernelError
from gpt2lab.runtime._device import Array, Device

_BYTES = 128  # of an encoded map
_GRANULE = 16  # the copy engine moves pieces of this many bytes
_LONGEST_SIDE = 256
_SWIZZLES = (32, 64, 128)


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An argument for a kernel's parameter `const __grid_constant__ TensorMap`.

    `array` may be any view whose last axis is contiguous. `box` is the shape of a tile. In shared memory the rows of
    a tile are swizzled over their whole width, which is 32, 64 or 128 bytes.
    """

    array: Array
    box: tuple[int, ...]

    def check(self, device: Device) -> None:
        """Raises a ValueError that ends a sentence about the parameter."""
        array = self.array
        if not device.holds(array) or array.dtype not in (np.float16, np.float32):
            raise ValueError(f"must map an array of float16 or float32 on {device.name}")
        if not 2 <= array.ndim == len(self.box) <= 5:
            raise ValueError(f"must map 2 to 5 axes, each with a side of the box: not {array.shape} and {self.box}")
        if not all(1 <= side <= _LONGEST_SIDE for side in self.box) or self._row_bytes not in _SWIZZLES:
            raise ValueError(f"needs a box with sides up to 256 and rows of 32, 64 or 128 bytes, not {self.box}")
        if array.strides[-1] != array.itemsize and array.shape[-1] > 1:
            raise ValueError("must map an array whose last axis is contiguous")
        if any(number % _GRANULE for number in (device.address(array), *self._strides)):
            raise ValueError(f"must map an array whose rows all start at a multiple of {_GRANULE} bytes")

    def encode(self, address: int) -> np.ndarray:
        """The bytes that the kernel is given. The driver counts axes from the innermost."""
        from cuda.bindings import driver

        status, encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_FLOAT{8 * self.array.itemsize}"),
            len(self.box),
            address,
            [driver.cuuint64_t(size) for size in reversed(self.array.shape)],
            [driver.cuuint64_t(stride) for stride in reversed(self._strides)],
            [driver.cuuint32_t(side) for side in reversed(self.box)],
            [driver.cuuint32_t(1) for _ in self.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{self._row_bytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )
        if status != 0:
            raise KernelError(
                f"The driver refused tiles of {self.box} in an array of {self.array.shape}: {status.name}."
            )
        return np.frombuffer(ctypes.string_at(encoded.getPtr(), _BYTES), np.uint8)

    @property
    def _row_bytes(self) -> int:
        return self.box[-1] * self.array.itemsize

    @property
    def _strides(self) -> list[int]:
        """Of all axes but the last. An axis of one element may have any stride, so it gets one that is allowed."""
        pairs = zip(self.array.shape[:-1], self.array.strides[:-1], strict=True)
        return [stride if size > 1 else _GRANULE * max(1, stride // _GRANULE) for size, stride in pairs]
