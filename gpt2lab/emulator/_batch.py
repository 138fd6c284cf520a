"""The state of a batch of blocks that run together, and how instructions get at it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpt2lab.emulator._lanes import EVERYONE, LANE, WARP, compact, uniform
from gpt2lab.emulator._memory import Memory
from gpt2lab.emulator._shadow import Origin
from gpt2lab.emulator._syntax import Instruction, Operand, Register, Symbol, UnsupportedError

UNSET = uniform(0, np.uint64)


class Undefined(NamedTuple):
    """The undefined bits of a register."""

    bits: np.ndarray
    origin: Origin


class Batch:
    def __init__(
        self, shape: tuple[int, int, int], register_count: int, symbols: dict[str, np.ndarray], memory: Memory
    ) -> None:
        self.shape = shape  # blocks, warps, 32
        self.registers = [UNSET] * register_count
        self.undefined: dict[int, Undefined] = {}  # by register, for those that have any; see _undefined.py
        self.symbols = symbols
        self.memory = memory
        self.mask = EVERYONE  # the threads that run the current instruction
        self.protected = 0  # a bit for each register that some thread outside the mask still needs
        self.polls: dict[Instruction, bytes] = {}  # the addresses that each volatile load or atomic last read
        self.is_polling = False  # one of them has just read the same addresses again
        self.reads = 0  # how many loads were not such a repeat
        self.meetings = 0  # how often threads have passed a barrier, or ended a phase of an mbarrier
        self.matrices: defaultdict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)  # a cache of _tensor.py

    def write(self, register: Operand, value: np.ndarray) -> None:
        """Set a register in the running threads. It takes the value in the others too, unless they need the old."""
        if not isinstance(register, Register):
            return
        if value.itemsize < register.size:
            value = value.astype(f"{'i' if value.dtype.kind == 'i' else 'u'}{register.size}")
        if self.protected >> register.index & 1:
            value = np.where(self.mask, value, as_type(self.registers[register.index], value.dtype))
        self.registers[register.index] = value

    def write_vector(self, registers: list[Operand], vector: np.ndarray) -> None:
        for index, register in enumerate(registers):
            self.write(register, vector[..., index])


Reader = Callable[[Batch], np.ndarray]


def as_type(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same bits as another type. Of a wider register, the low bits."""
    if value.itemsize != dtype.itemsize:
        value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
    return value.view(dtype)


def reader(operand: Operand, dtype: np.dtype) -> Reader:
    """A function that gives the operand's value, as `dtype`."""
    if isinstance(operand, Register):
        index = operand.index

        def read(batch: Batch) -> np.ndarray:
            value = batch.registers[index]
            return value if value.dtype is dtype else as_type(value, dtype)

        return (lambda batch: ~read(batch)) if operand.negated else read
    if isinstance(operand, Symbol):
        return lambda batch: as_type(batch.symbols[operand.name], dtype)
    if isinstance(operand, np.floating) and dtype.kind != "f":
        constant = as_type(uniform(operand, operand.dtype), dtype)
    elif isinstance(operand, int | np.floating):
        constant = uniform(operand, dtype)
    else:
        raise UnsupportedError
    return lambda batch: constant


def raw_reader(operand: Operand, dtype: np.dtype) -> Reader:
    """Like `reader`, but a register comes as the very array that it holds, so that caches can recognise it."""
    if isinstance(operand, Register) and not operand.negated:
        index = operand.index
        return lambda batch: batch.registers[index]
    return reader(operand, dtype)


def special_registers(grid: tuple[int, ...], block: tuple[int, ...], blocks: range) -> dict[str, np.ndarray]:
    threads = np.arange(-(-np.prod(block) // WARP) * WARP).reshape(1, -1, WARP)
    lane = LANE.astype(np.int64)
    below, own = (1 << lane) - 1, 1 << lane
    values = {
        "%laneid": lane,
        "%warpid": threads[..., :1] // WARP,
        "WARP_SZ": uniform(WARP, np.int64),
        "%lanemask_eq": own,
        "%lanemask_lt": below,
        "%lanemask_le": below | own,
        "%lanemask_ge": ~below,
        "%lanemask_gt": ~(below | own),
    }
    for name, index, extents in ("tid", threads, block), ("ctaid", np.array(blocks).reshape(-1, 1, 1), grid):
        for axis, extent in zip("xyz", extents, strict=True):
            values[f"%{name}.{axis}"] = compact(index % extent)
            values[f"%n{name}.{axis}"] = uniform(extent, np.int64)
            index = index // extent
    return {name: value.astype(np.uint32) for name, value in values.items()}
