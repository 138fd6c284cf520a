"""Tiles as the copy engine and the tensor cores find them: by a tensor map, or by a matrix descriptor.

Both move pieces of 16 bytes. A swizzle exchanges the pieces within each 128 bytes of shared memory, by their address.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gpt2lab.errors import NotEmulatedError
from gpt2lab.limits import owner_of

PIECE = 16  # bytes
MAP_BYTES = 128
DESCRIBED_BYTES = 1 << 18  # a descriptor holds a shared address modulo this
_DESCRIBED_SWIZZLES = PIECE, 128, 64, 32


def swizzled(addresses: np.ndarray, width: int) -> np.ndarray:
    """`width` is 32, 64 or 128 bytes, or 16 for no swizzle."""
    return addresses ^ addresses >> 3 & width - PIECE


@dataclass(frozen=True, eq=False)
class MappedArray:
    """What a tensor map holds. Axes run from the outermost, and the last is contiguous."""

    array: np.ndarray
    box: tuple[int, ...]
    swizzle: int  # bytes, as `swizzled` takes it

    @cached_property
    def memory(self) -> np.ndarray:
        """The bytes from its first element to its last."""
        array, owner = self.array, owner_of(self.array)
        size = sum((count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True))
        memory = owner.ravel("K").view(np.uint8)[array.ctypes.data - owner.ctypes.data :][: size + array.itemsize]
        memory.flags.writeable = array.flags.writeable
        return memory

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.box) * self.array.itemsize

    @property
    def width(self) -> int:
        """The most bytes that lie either all inside the array or all outside it."""
        return math.gcd(self.array.shape[-1] * self.array.itemsize, PIECE)

    def locate(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each corner, and each `width` bytes of its tile: their offset in `memory`, and whether they exist."""
        shape, step = np.array(self.array.shape), self.width // self.array.itemsize
        strides = *self.array.strides[:-1], self.array.itemsize
        offsets, inside = np.zeros((len(corners), 1), np.int64), np.ones((len(corners), 1), bool)
        for axis, side in enumerate(self.box):
            indices = corners[:, axis, None] + np.arange(0, side, step if axis == len(self.box) - 1 else 1)
            exists = (indices >= 0) & (indices < shape[axis])
            offsets = (offsets[..., None] + indices[:, None] * strides[axis]).reshape(len(corners), -1)
            inside = (inside[..., None] & exists[:, None]).reshape(len(corners), -1)
        return offsets, inside


@lru_cache(maxsize=1024)
def described_pieces(descriptor: int, rows: int, is_transposed: bool) -> np.ndarray:
    """The addresses of a wgmma's operand, which has `rows` along M or N, and 32 bytes along K.

    They come as (row, half of K). If it is transposed, a piece runs down 8 rows, and they come as (rows / 8, k).
    """
    start, leading, stride = (PIECE * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = _DESCRIBED_SWIZZLES[descriptor >> 62]
    if descriptor >> 49 & 7 and width > PIECE:
        raise NotEmulatedError("The emulator does not support a descriptor's base offset. Align the tile to 1,024.")
    if is_transposed:
        across, k = np.ogrid[: rows // 8, :16]
        if width == PIECE:
            leading, stride = stride, leading
        atom, piece = np.divmod(across, width // PIECE)
        offsets = atom * leading + piece * PIECE + k // 8 * stride + k % 8 * width
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * width + half * (leading if width == PIECE else PIECE)
    return swizzled(start + offsets, width)
