"""The state of a batch of blocks that run together, and how an instruction becomes an action on it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt2lab.emulator.analysis.shadow import Origin
from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.lanes import EVERYONE, LANE, WARP, compact, uniform
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, Operand, Register, Symbol, UnsupportedError
from gpt2lab.emulator.regions import Pieces, Region

UNSET = uniform(0, np.uint64)
_MOST_WARPS = 64  # of a multiprocessor


class Undefined(NamedTuple):
    """The undefined bits of a register."""

    bits: np.ndarray
    origin: Origin


class Unfinished(NamedTuple):
    """The sums of a wgmma in a register."""

    started: np.ndarray  # the time for each thread, or 0
    wgmma: Instruction


class Batch:
    def __init__(
        self, shape: tuple[int, int, int], register_count: int, symbols: dict[str, np.ndarray], memory: Memory
    ) -> None:
        self.shape = shape  # blocks, warps, 32
        self.registers = [UNSET] * register_count
        self.undefined: dict[int, Undefined] = {}  # by register, for those that have any; see undefined.py
        self.symbols = symbols
        self.memory = memory
        self.mask = EVERYONE  # the threads that run the current instruction
        self.protected = 0  # a bit for each register that some thread outside the mask still needs
        self.polls: dict[Instruction, bytes] = {}  # the addresses that each volatile load or atomic last read
        self.is_polling = False  # one of them has just read the same addresses again
        self.reads = 0  # how many loads were not such a repeat
        self.carry = ~EVERYONE  # of the last add.cc, sub.cc or mad.cc
        self.cycles = 0  # what clock() has last given
        self.meetings = 0  # how often threads have passed a barrier, or ended a phase of an mbarrier
        self.matrices: defaultdict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)  # a cache of tensor.py
        self.tiles: dict[Hashable, list[tuple[list[int], Pieces]]] = {}  # a cache of wgmma.py
        self.unfinished: dict[int, Unfinished] = {}  # by register; see unfinished.py
        # With no wgmma.fence at all, and with none since their last wait; see warpgroup_registers.py.
        self.never_fenced = self.unfenced = EVERYONE
        self.set_since_wait: dict[Instruction, np.ndarray] = {}  # the threads that have run each
        self.set_since_fence: dict[Instruction, np.ndarray] = {}
        self.last_fence: Instruction | None = None
        self.owed: dict[Region, np.ndarray] = {}  # see mbarriers.py
        self.promises: dict[int, Instruction] = {}  # by an mbarrier's address, the last to tell it of bytes
        # For each wait that has just failed: given the threads that are stuck for good, it says why, if it can.
        self.stalls: dict[Instruction, Callable[[np.ndarray], FaultError | None]] = {}
        self.gone_ahead: dict[int, np.ndarray] = {}  # by a barrier's number, those whose bar.arrive it still counts
        self.cluster_arrivals = self.cluster_waits = uniform(0, np.int32)  # of each thread, at its cluster's barrier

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


def special_registers(
    grid: tuple[int, ...],
    block: tuple[int, ...],
    blocks: range,
    cluster: tuple[int, ...] = (1, 1, 1),
    multiprocessors: int = 0,
) -> dict[str, np.ndarray]:
    """Blocks are numbered cluster by cluster, and go to the multiprocessors in turn, if those are known."""
    threads = np.arange(-(-np.prod(block) // WARP) * WARP).reshape(1, -1, WARP)
    lane = LANE.astype(np.int64)
    below, own = (1 << lane) - 1, 1 << lane
    values = {
        "%laneid": lane,
        "%warpid": threads[..., :1] // WARP,
        "%nwarpid": uniform(_MOST_WARPS, np.int64),
        "WARP_SZ": uniform(WARP, np.int64),
        "%lanemask_eq": own,
        "%lanemask_lt": below,
        "%lanemask_le": below | own,
        "%lanemask_ge": ~below,
        "%lanemask_gt": ~(below | own),
    }
    if multiprocessors:
        values["%smid"] = compact(np.array(blocks).reshape(-1, 1, 1) % multiprocessors)
        values["%nsmid"] = uniform(multiprocessors, np.int64)
    numbers, ranks = np.divmod(np.array(blocks).reshape(-1, 1, 1), np.prod(cluster))
    clusters = tuple(extent // size for extent, size in zip(grid, cluster, strict=True))
    values["%cluster_ctarank"], values["%cluster_nctarank"] = compact(ranks), uniform(np.prod(cluster), np.int64)
    for name, count, index, extents in (
        ("tid", "ntid", threads, block),
        ("clusterid", "nclusterid", numbers, clusters),
        ("cluster_ctaid", "cluster_nctaid", ranks, cluster),
    ):
        for axis, extent in zip("xyz", extents, strict=True):
            values[f"%{name}.{axis}"] = compact(index % extent)
            values[f"%{count}.{axis}"] = uniform(extent, np.int64)
            index = index // extent
    for axis, extent, size in zip("xyz", grid, cluster, strict=True):
        values[f"%ctaid.{axis}"] = values[f"%clusterid.{axis}"] * size + values[f"%cluster_ctaid.{axis}"]
        values[f"%nctaid.{axis}"] = uniform(extent, np.int64)
    return {name: value.astype(np.uint32) for name, value in values.items()} | {"%globaltimer": UNSET}


Action = Callable[[Batch], None]
Decoder = Callable[[Instruction], Action]


class Decoders:
    """The decoders of one family of instructions."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Decoder, set[str]]] = {}

    def register(self, names: str, modifiers: str = "") -> Callable[[Decoder], Decoder]:
        """Declare a decoder, and every modifier that it understands besides the types. Any other is refused."""

        def add(decoder: Decoder) -> Decoder:
            self._by_name |= dict.fromkeys(names.split(), (decoder, {*modifiers.split(), *TYPES}))
            return decoder

        return add

    def __contains__(self, instruction: Instruction) -> bool:
        return instruction.name in self._by_name

    def modifiers_of(self, name: str) -> set[str]:
        """None at all if the instruction is of another family."""
        return self._by_name[name][1] if name in self._by_name else set()

    def decode(self, instruction: Instruction) -> Action:
        decoder, understood = self._by_name[instruction.name]
        # A modifier such as L2::128B is a hint to a cache, and the emulator has none.
        if any(word not in understood and not word.startswith(("L1::", "L2::")) for word in instruction.modifiers):
            raise UnsupportedError
        return decoder(instruction)


def elementwise(
    instruction: Instruction, function: Callable[..., np.ndarray], dtypes: Sequence[np.dtype] | None = None
) -> Action:
    """The action `first operand = function(other operands)`. They are read as `dtypes`, or as the instruction's."""
    result, *operands = instruction.operands
    dtypes = dtypes or [instruction.dtype] * len(operands)
    if len(dtypes) < len(operands) or isinstance(result, tuple):
        raise UnsupportedError
    readers = list(map(reader, operands, dtypes))
    if len(readers) == 2:  # most are, and a list costs as much as a small sum
        first, second = readers
        return lambda batch: batch.write(result, function(first(batch), second(batch)))
    return lambda batch: batch.write(result, function(*[read(batch) for read in readers]))
