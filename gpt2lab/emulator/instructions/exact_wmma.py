"""wmma on 8-bit integers and on doubles.

A fragment is cut into tiles of 8 rows, one below the other, and those of a result then side by side. Lane l holds a
quarter of row l // 4 of each. As in tensor.py, the second operand is held transposed.
"""

import re
from collections.abc import Callable

import numpy as np

from gpt2lab.emulator.instructions.batch import Action, Batch, reader
from gpt2lab.emulator.instructions.transfers import space_of
from gpt2lab.emulator.lanes import LANE, by_lane, side_by_side
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, Operand, leaves
from gpt2lab.emulator.regions import Access

EXACT_TYPES = {"s8", "u8", "s32", "f64"}


class _Fragment:
    def __init__(self, instruction: Instruction, registers: Operand, role: str, kind: str) -> None:
        m, n, k = map(int, re.findall(r"m(\d+)n(\d+)k(\d+)", instruction.opcode)[0])
        self.shape, across = {"a": ((m, k), k), "b": ((n, k), k)}.get(role, ((m, n), 8))
        self.dtype, self.run = TYPES[kind], across // 4  # so many neighbours in a row belong to one lane
        corners = [(top, left) for left in range(0, self.shape[1], across) for top in range(0, self.shape[0], 8)]
        tops, lefts = np.array([(top, left + each) for top, left in corners for each in range(self.run)]).T
        # By lane and element.
        self.rows, self.columns = tops + LANE[0].T // 4, lefts + LANE[0].T % 4 * self.run
        self._registers, self._word = leaves(registers), TYPES["u64" if kind == "f64" else "u32"]
        self._readers = [reader(each, self._word) for each in self._registers]

    def read(self, batch: Batch) -> np.ndarray:
        """Each lane's elements, along a fourth axis."""
        return np.ascontiguousarray(by_lane(side_by_side([read(batch) for read in self._readers]))).view(self.dtype)

    def write(self, batch: Batch, elements: np.ndarray) -> None:
        batch.write_vector(self._registers, np.ascontiguousarray(elements).view(self._word))

    def matrix(self, batch: Batch) -> np.ndarray:
        """As doubles, which hold every sum of such integers exactly."""
        elements = self.read(batch)
        matrix = np.empty((*elements.shape[:2], *self.shape))
        matrix[:, :, self.rows, self.columns] = elements
        return matrix


def multiply(instruction: Instruction) -> Action:
    parts = zip(instruction.operands, "dabc", instruction.types, strict=True)
    d, a, b, c = (_Fragment(instruction, *each) for each in parts)

    def run(batch: Batch) -> None:
        sums = (a.matrix(batch) @ b.matrix(batch).swapaxes(2, 3) + c.matrix(batch))[:, :, d.rows, d.columns]
        if instruction.has("satfinite"):
            sums = sums.clip(-(2**31), 2**31 - 1)
        d.write(batch, sums if instruction.has("f64") else sums.astype(np.int64).astype(np.int32))

    return run


def move(instruction: Instruction, read_rows: Callable[[Batch], tuple[np.ndarray, np.ndarray]]) -> Action:
    is_store, size = instruction.has("store"), instruction.dtype.itemsize
    role = str(instruction.which("a", "b", "c", "d"))
    fragment = _Fragment(instruction, instruction.operands[is_store], role, instruction.types[-1])
    along_rows = instruction.has("col") == (role == "b")
    lines, places = (fragment.rows, fragment.columns) if along_rows else (fragment.columns, fragment.rows)
    count = fragment.run if along_rows else 1
    access = Access(instruction, "store" if is_store else "load", space_of(instruction), count * size)

    def run(batch: Batch) -> None:
        (base, stride), firsts = read_rows(batch), range(0, lines.shape[1], count)
        addresses = [base + (lines[:, first] * stride + places[:, first]) * size for first in firsts]
        if is_store:
            elements = fragment.read(batch)
            for first, each in zip(firsts, addresses, strict=True):
                batch.memory.store(access, each, 0, batch.mask, elements[..., first : first + count].copy())
        else:
            loaded = side_by_side([batch.memory.load(access, each, 0, batch.mask)[..., 0] for each in addresses])
            fragment.write(batch, loaded)

    return run
