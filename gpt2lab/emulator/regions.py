"""The address space: where each array lies, and which bytes a pointer names.

Every array gets a slot of its own, with a wide empty margin on both sides. An index that runs off one array therefore
never lands in the next, even in shared memory. The low eight bits of an address are what they would be on a GPU, so
alignment, sectors and banks are true. All spaces share the one numbering, which makes `cvta` a plain copy.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from gpt2lab.emulator.lanes import any_along, common_shape, compact, first_of, spread
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.tiles import PIECE, MappedArray

SHARED_LIMIT = 1 << 32  # a shared address must fit a 32-bit register
SHARED_SLOT = 1 << 24
_SLOT = 1 << 40
WIDEST_ACCESS = 16
# The shared memory that a GPU sets aside in each block, where the warps of cooperative groups' wide tiles meet.
RESERVED_SHARED = "%reserved_smem_offset_1"
DYNAMIC_SHARED_BYTES = "%dynamic_smem_size"


def slot_start(space: str, number: int) -> int:
    """Where the array with this number starts: in the middle of its slot. The slot of the null pointer stays empty."""
    size = SHARED_SLOT if space == "shared" else _SLOT
    return (number + 1) * size + size // 2


def slot_of(address: int) -> range:
    size = SHARED_SLOT if 0 <= address < SHARED_LIMIT else _SLOT
    start = address - address % size
    return range(SHARED_LIMIT if start == 0 and size == _SLOT else start, start + size)


@dataclass(frozen=True, eq=False)
class Region:
    """One array."""

    name: str
    space: str
    start: int
    size: int
    # Its bytes: one-dimensional if all threads see the same ones. Otherwise (blocks, 1, 1, bytes) for shared memory
    # and (blocks, warps, 32, bytes) for local, padded at both ends to addresses that are multiples of 16.
    data: np.ndarray
    mapped: tuple[MappedArray, int] | None = None  # if it is a tensor map: what that holds, and its array's address
    holds_structs: bool = False  # then a copy may bring it undefined bytes: their padding, or an unused member

    @property
    def is_private(self) -> bool:
        """Whether each block, or each thread, has a copy of its own."""
        return self.space in ("shared", "local")

    @property
    def starts_undefined(self) -> bool:
        """The reserved shared memory starts as zeros."""
        return self.is_private and self.name != RESERVED_SHARED

    @property
    def origin(self) -> int:
        """The address of the first byte of `data`."""
        return self.start if self.data.ndim == 1 else self.start - self.start % WIDEST_ACCESS


@dataclass(frozen=True, eq=False)
class Access:
    """What an instruction does with the memory that it points at."""

    instruction: Instruction
    kind: str  # "load", "store", "atomic", or "copy" for the write of a cp.async
    space: str | None  # None for a generic address
    width: int  # bytes a thread
    unread: int = 0  # how many of the last of them a cp.async leaves alone, and takes as zero


class Pointer:
    """The addresses in one register, studied once for all the accesses that add a constant offset to them."""

    def __init__(self, base: np.ndarray, mask: np.ndarray, owners: np.ndarray | None = None) -> None:
        self.base = base
        self.owners = owners  # the batch's block whose shared memory each address is in, unless each is in its own
        self.mask = mask
        addresses = base.view(np.int64) if base.itemsize == 8 else base.astype(np.int64)
        if mask.size > 1:  # an idle thread may hold anything: give it the address of a busy one
            shared_axes = tuple(axis for axis in range(3) if base.shape[axis] == 1)
            needed = any_along(mask, shared_axes)
            addresses = np.where(needed, addresses, first_of(needed, addresses))
        self.lowest = int(addresses.min())
        self.relative = addresses - self.lowest
        self.bits = int(np.bitwise_or.reduce(self.relative, axis=None))
        self.span = int(addresses.max()) - self.lowest
        self.memo: dict[Any, Any] = {}  # whatever else has been worked out from these addresses

    def parts(self) -> list["Pointer"]:
        """One pointer for each slot that the threads point into."""
        slot = slot_of(self.lowest)
        if self.lowest + self.span < slot.stop:
            return [self]
        inside = self.relative + self.lowest <= slot.stop - 1
        sides = (Pointer(self.base, compact(self.mask & side), self.owners) for side in (inside, ~inside))
        return [part for side in sides for part in side.parts()]

    def elements(self, width: int) -> np.ndarray:
        """How many elements of `width` bytes each thread points past the lowest address."""
        if width not in self.memo:
            self.memo[width] = self.relative >> width.bit_length() - 1
        return self.memo[width]

    def locate(self, region: Region, offset: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """A flat view of the region in elements of `width` bytes, and each thread's index into it."""
        element = element_type(width)
        first = self.lowest + offset - region.origin
        if region.data.ndim == 1:
            return region.data[first : first + self.span + width].view(element), self.elements(width)
        if (region, width) not in self.memo:
            *copies, size = region.data.shape
            starts = np.arange(0, region.data.size // width, size // width).reshape(copies)
            starts = starts if self.owners is None or region.space != "shared" else starts.take(self.owners)
            self.memo[region, width] = starts + self.elements(width)
        return region.data.reshape(-1)[first:].view(element), self.memo[region, width]

    def read(self, region: Region, offset: int, access: Access) -> np.ndarray:
        """Each thread's bytes, as one element."""
        width, first = access.width, self.lowest + offset - region.origin
        if region.space == "shared" and len(self.relative) == 1 and self.owners is None:  # alike in every block
            return region.data[:, 0, 0].view(element_type(width)).take(self.elements(width)[0] + first // width, axis=1)
        if access.unread:
            count = width - access.unread
            data = np.zeros((*self.relative.shape, width), np.uint8)
            data[..., :count] = region.data[self.relative[..., None] + first + np.arange(count)]
            return data.view(element_type(width))[..., 0]
        elements, index = self.locate(region, offset, width)
        return elements.take(index)

    def write(self, region: Region, offset: int, value: np.ndarray) -> None:
        elements, index = self.locate(region, offset, value.itemsize)
        places, values = select(self.mask, index, value)
        elements[places] = values


@dataclass(frozen=True, eq=False)
class Pieces:
    """Memory that an engine moves for some threads. Arrays have three axes: one of tiles, one of warps, and pieces."""

    access: Access
    region: Region
    pointer: Pointer
    blocks: np.ndarray  # of the threads, within their batch
    threads: np.ndarray  # one for a copy, and the first of each warp for a wgmma
    barriers: tuple[np.ndarray, np.ndarray] | None = None  # the mbarrier that counts each copy, and its block

    @property
    def owners(self) -> np.ndarray:
        return self.blocks if self.pointer.owners is None else self.pointer.owners

    @property
    def first(self) -> int:
        """The lowest byte of the region's data that it touches."""
        return self.pointer.lowest - self.region.origin

    @property
    def end(self) -> int:
        return self.first + self.pointer.span + self.access.width

    @cached_property
    def index(self) -> np.ndarray:
        """Of each piece of shared memory, counted through all the batch's copies of the array."""
        return self.pointer.locate(self.region, 0, PIECE)[1] + self.first // PIECE


@cache
def element_type(width: int) -> np.dtype:
    return np.dtype(f"u{width}" if width <= 8 else f"V{width}")


def select(mask: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """What the threads in the mask hold, as flat arrays that line up."""
    shape = common_shape(mask, *values)
    if mask.size == 1:
        return [spread(value, shape).reshape(-1) for value in values]
    chosen = spread(mask, shape)
    return [spread(value, shape)[chosen] for value in values]
