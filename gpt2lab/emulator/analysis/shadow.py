"""Which bits of memory are undefined."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpt2lab.emulator.lanes import common_shape, spread
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import Access, Pointer, Region, element_type

ALL_BITS = 0xFF


class Origin(NamedTuple):
    """Where an undefined value came from."""

    what: str  # completes "It comes from"
    instruction: Instruction | None
    is_copy: bool = False  # it has only been moved since, as a struct's padding is


class Shadow:
    """Has a set bit for each undefined bit of one array. While blocks or threads agree, they share one copy of it."""

    def __init__(self, region: Region, bits: np.ndarray | None = None) -> None:
        """Without `bits`, all of the array is undefined."""
        self._copies = region.data.shape[:-1]
        if bits is None:
            bits = np.full((1, 1, 1, region.data.shape[-1]), ALL_BITS, np.uint8)
        self._bits = replace(region, data=bits)
        self._stored: Origin | None = None  # of the latest undefined value that a thread stored here
        self._version = object()  # changes when bits become undefined

    def origin(self, load: Instruction) -> Origin:
        what = f"{self._bits.space} array {self._bits.name}, where nothing was written"
        return self._stored or Origin(what, load, is_copy=True)

    def read(self, access: Access, pointer: Pointer, offset: int) -> np.ndarray:
        if pointer.owners is not None:
            self._widen(self._copies)
        return pointer.read(self._bits, offset, access)

    def is_defined(self, access: Access, pointer: Pointer, offset: int) -> bool:
        """For all the pointer's threads. A loop asks the same again, so the pointer remembers a yes."""
        key = self._version, offset, access.width, access.unread
        if key not in pointer.memo:
            bits = self.read(access, pointer, offset)[..., None].view(np.uint8)
            if bits.any() and (bits.any(axis=3) & pointer.mask).any():
                return False
            pointer.memo[key] = True
        return True

    def define(self, access: Access, pointer: Pointer, offset: int) -> None:
        key = self._version, offset, access.width, 0
        if key not in pointer.memo:
            self._write(pointer, offset, np.zeros((1, 1, 1), element_type(access.width)))
            pointer.memo[key] = True

    def undefine(self, pointer: Pointer, offset: int, bits: np.ndarray, origin: Origin) -> None:
        self._write(pointer, offset, bits)
        self._stored, self._version = origin, object()

    def _write(self, pointer: Pointer, offset: int, bits: np.ndarray) -> None:
        if pointer.owners is not None:
            self._widen(self._copies)
        elif self._copies:
            shape = common_shape(pointer.mask, pointer.relative, bits, self._bits.data[..., 0])
            self._widen(tuple(map(min, shape, self._copies)))
        pointer.write(self._bits, offset, bits)

    def _widen(self, copies: tuple[int, ...]) -> None:
        if copies != (data := self._bits.data).shape[:-1]:
            self._bits = replace(self._bits, data=spread(data, (*copies, data.shape[-1])).copy())
