"""Follows undefined values through the registers, and reports one that reaches global memory, an address or a branch.

A value is undefined if it comes from memory that nobody wrote, a register that was never set, a shuffle from a lane
that takes no part, or an integer division by zero. To hold one is legal, and so is to compute with it and drop it.

Arithmetic on an undefined bit makes its whole result undefined. An instruction that only moves, picks or combines
bits is run twice more, with the undefined bits as zeros and as ones: where the results differ, they are undefined.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gpt2lab.emulator.analysis.shadow import ALL_BITS, Origin
from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Batch, Reader, Undefined, as_type, reader
from gpt2lab.emulator.instructions.floats import halves, packed
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.instructions.transfers import address_of, space_of
from gpt2lab.emulator.instructions.warps import lanes_without_source
from gpt2lab.emulator.lanes import compact, uniform
from gpt2lab.emulator.ptx.library_code import Computation, computation_from
from gpt2lab.emulator.ptx.syntax import TYPES, Address, Instruction, Register, leaves
from gpt2lab.emulator.regions import Access, Pieces, element_type

_LOADS = {"ld", "ldu", "ldmatrix", "wmma", "cp", "atom", "red", "wgmma"}
_RUN_TWICE = {*_LOADS, "st", "mov", "cvta", "selp", "and", "or", "not", "shl", "shr", "shf", "prmt", "bfe", "bfi"}
_RUN_TWICE |= {"shfl", "vote", "match", "redux", "bar", "barrier", "mma", "movmatrix", "stmatrix"}
_COPIES = {"ld", "st", "mov", "prmt"}
_NEVER_SET = Origin("a variable that was never set", None, is_copy=True)

_Bits = dict[Register, np.ndarray]


def with_tracking(steps: list[Step], sources: Mapping[str, str]) -> list[Step]:
    """The same steps, for a batch whose `undefined` starts as `never_set` gives it."""
    code, successors = [step.instruction for step in steps], [step.successors for step in steps]
    computation_at = cache(partial(computation_from, code=code, successors=successors, sources=sources))
    tracked = [replace(step, action=_Tracked(step).run) for step in steps]
    for position, step in enumerate(tracked):
        if step.guard and (guard := step.instruction.guard):
            step.guard = _checked_guard(step.guard, step.instruction)
            if step.instruction.name == "bra":
                step.bypass = partial(_bypass, guard, partial(computation_at, position))
    return tracked


def never_set(steps: list[Step]) -> dict[int, Undefined]:
    """The registers that some path reads before anything has written them."""
    registers = {each for step in steps for each in step.instruction.read if steps[0].live >> each.index & 1}
    return {each.index: Undefined(_all_bits(each), _NEVER_SET) for each in registers}


def _bypass(guard: Register, find: Callable[[], Computation | None], batch: Batch) -> tuple[int, np.ndarray] | None:
    """A library function that would branch on an undefined value is skipped, and its results are undefined."""
    threads = _threads_with_undefined(batch, guard)
    if threads is None or (computation := find()) is None:
        return None
    origin = batch.undefined[guard.index].origin._replace(is_copy=False)
    batch.mask, batch.protected = compact(threads), ~0
    for register in computation.results:
        set_undefined(batch, register, _all_bits(register), origin)
    return computation.end, batch.mask


def _checked_guard(read: Reader, instruction: Instruction) -> Reader:
    guard = instruction.guard
    assert guard is not None

    def checked(batch: Batch) -> np.ndarray:
        if guard.index in batch.undefined:
            _refuse(batch, instruction, [guard], "it branches on an undefined value")
        return read(batch)

    return checked


class _Tracked:
    """One instruction's action, with the upkeep of the undefined bits around it."""

    def __init__(self, step: Step) -> None:
        self._action, self._instruction = step.action, (instruction := step.instruction)
        addresses = [each for each in instruction.operands if isinstance(each, Address)]
        self._addresses = [each for each in leaves(tuple(addresses)) if isinstance(each, Register)]
        self._inputs = instruction.read[instruction.guard is not None :]
        if instruction.has("bulk", "mma_async"):  # a size, a mask of blocks or a descriptor says where, too
            self._addresses = [each for each in self._inputs if instruction.has("bulk") or each.size == 8]
        self._touched = frozenset(each.index for each in self._inputs + instruction.written)
        self._source = _source_of_undefined(instruction)
        self._may_load = instruction.name in _LOADS

    def run(self, batch: Batch) -> None:
        is_clean = self._touched.isdisjoint(batch.undefined) if batch.undefined else True
        if is_clean and not self._may_load and not self._source:
            self._action(batch)
            return
        instruction, memory = self._instruction, batch.memory
        if not is_clean:
            _refuse(batch, instruction, self._addresses, "it uses an address that is undefined")
        values = {each.index: batch.registers[each.index] for each in self._inputs}
        arising = self._source(batch) if self._source else None
        memory.met_undefined = None
        self._action(batch)
        origin = memory.met_undefined
        if is_clean and origin is None and arising is None:
            return
        origin = origin or next((batch.undefined[each.index].origin for each in self._held(batch, self._inputs)), None)
        if origin and instruction.name not in _COPIES and not _converts_integers(instruction):
            origin = origin._replace(is_copy=False)
        results = self._spread(batch, values, origin) if origin else {}
        if arising:
            threads, origin = arising
            result = instruction.written[0]
            results[result] = _all_bits(result) * threads | results.get(result, False)
        for register in instruction.written:
            set_undefined(batch, register, results.get(register), origin)

    def _held(self, batch: Batch, registers: list[Register]) -> list[Register]:
        return [each for each in registers if _threads_with_undefined(batch, each) is not None]

    def _spread(self, batch: Batch, values: dict[int, np.ndarray], origin: Origin) -> _Bits:
        """The undefined bits of the results. Those of a store go to memory."""
        instruction = self._instruction
        if instruction.has("bulk"):  # the copy has taken the undefined bits along
            return {}
        if instruction.name in ("atom", "red"):
            return self._through_atomic(batch, values, origin)
        if instruction.name in _RUN_TWICE or _converts_integers(instruction):
            return self._by_running_twice(batch, values, origin)
        inputs = [batch.undefined[each.index].bits for each in self._held(batch, self._inputs)]
        results = instruction.written
        if instruction.types[-1:] in (["f16x2"], ["bf16x2"]) and all(each.size == 4 for each in self._inputs + results):
            spoiled = (halves(_union(inputs)) != 0) * np.uint16(0xFFFF)
            return {results[0]: packed(spoiled[..., 0], spoiled[..., 1])}
        if instruction.name == "cvt" and instruction.types[0].endswith("x2"):
            high, low = ((_bits_of(batch, each) != 0) * np.uint16(0xFFFF) for each in instruction.operands[1:])
            return {results[0]: packed(low, high)}
        if instruction.name == "xor":
            return {results[0]: _union(inputs)}
        if instruction.name in ("brx", "mbarrier"):
            _refuse(batch, instruction, self._inputs, "it branches or waits on an undefined value")
        threads = _union([bits != 0 for bits in inputs])
        return {each: _all_bits(each) * threads for each in results}

    def _by_running_twice(self, batch: Batch, values: dict[int, np.ndarray], origin: Origin) -> _Bits:
        (zeros, stores), (ones, other_stores) = (self._run_aside(batch, values, fill) for fill in (False, True))
        for (access, base, offset, mask, vector), (*_, other) in zip(stores, other_stores, strict=False):
            _store(batch, access, base, offset, mask, vector.view(np.uint8) ^ other.view(np.uint8), origin)
        results = {
            each: _bits(zeros[each.index], each) ^ _bits(ones[each.index], each) for each in self._instruction.written
        }
        if self._instruction.name == "selp":  # the two runs have tried each side with only one filling
            first, second, choice = (_bits_of(batch, each) for each in self._instruction.operands[1:])
            return {each: bits | (first | second) * (choice != 0) for each, bits in results.items()}
        return results

    def _run_aside(self, batch: Batch, values: dict[int, np.ndarray], fill: bool) -> tuple[dict, list[tuple]]:
        """The registers and the stores of one more run, which leaves the batch as it is."""
        registers, memory = dict(values), _MemoryAside(batch.memory, fill)
        for each in self._inputs:
            if each.index in batch.undefined and each not in self._addresses:
                value, bits = _bits(values[each.index], each), batch.undefined[each.index].bits
                registers[each.index] = value | bits if fill else value & ~bits
        aside = copy.copy(batch)
        vars(aside).update(registers=registers, memory=memory, protected=0, polls={}, matrices=defaultdict(dict))
        self._action(aside)
        return registers, memory.stores

    def _through_atomic(self, batch: Batch, values: dict[int, np.ndarray], origin: Origin) -> _Bits:
        """An atomic is a load, arithmetic and a store. Only an exchange drops what was there."""
        instruction = self._instruction
        address, *operands = instruction.operands[instruction.has_result :]
        read_base, offset = address_of(address)
        base = values[self._addresses[0].index] if self._addresses else read_base(batch)
        access = Access(instruction, "store", space_of(instruction), instruction.dtype.itemsize)
        before = batch.memory.load_undefined(access, base, offset, batch.mask)[..., 0]
        spoiled = _union(
            [_bits_of(batch, each) != 0 for each in operands] + [before != 0] * (not instruction.has("exch"))
        )
        if (threads := batch.mask if instruction.has("exch") else compact(spoiled & batch.mask)).any():
            bits = spoiled[..., None] * np.full(access.width, ALL_BITS, np.uint8)
            _store(batch, access, base, offset, threads, bits, origin)
        return dict.fromkeys(instruction.written, before)


class _MemoryAside:
    """Gives the undefined bits of memory as `fill` and the rest as zeros, and keeps the stores in a list."""

    def __init__(self, memory: Memory, fill: bool) -> None:
        self._memory, self._fill = memory, fill
        self.stores: list[tuple] = []
        self.races = None

    def load_pieces(self, pieces: Pieces) -> np.ndarray:
        bits = self._memory.undefined_in(pieces)
        return bits if self._fill else np.zeros_like(bits)

    def load(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> np.ndarray:
        if self._fill:
            return self._memory.load_undefined(access, base, offset, mask)
        return np.zeros((1, 1, 1, 1), element_type(access.width))

    def store(self, *store: object) -> None:
        self.stores.append(store)


def _converts_integers(instruction: Instruction) -> bool:
    return instruction.name == "cvt" and all(kind[0] in "su" for kind in instruction.types)


def _source_of_undefined(instruction: Instruction) -> Callable[[Batch], tuple[np.ndarray, Origin] | None] | None:
    """For an instruction that can make an undefined value from defined ones: a function that says in which threads."""
    if instruction.name == "shfl" and instruction.written:
        find = lanes_without_source(instruction)
        origin = Origin("a shuffle from a lane that is outside the mask, has returned or does not exist", instruction)
    elif instruction.name in ("div", "rem") and instruction.dtype.kind in "iu":
        read_divisor = reader(instruction.operands[2], TYPES[instruction.types[-1]])
        origin = Origin("an integer division by zero", instruction)

        def find(batch: Batch) -> np.ndarray:
            return read_divisor(batch) == 0
    else:
        return None

    def source(batch: Batch) -> tuple[np.ndarray, Origin] | None:
        threads = find(batch)
        return (threads, origin) if threads.any() and (threads & batch.mask).any() else None

    return source


def _store(
    batch: Batch, access: Access, base: np.ndarray, offset: int, mask: np.ndarray, bits: np.ndarray, origin: Origin
) -> None:
    for region, threads in batch.memory.store_undefined(access, base, offset, mask, bits, origin):
        _report(
            batch, access.instruction, threads, f"it writes an undefined value to global array {region.name}", origin
        )


def set_undefined(batch: Batch, register: Register, bits: np.ndarray | None, origin: Origin | None) -> None:
    """As `Batch.write` sets the value."""
    old = batch.undefined.pop(register.index, None)
    kept = old.bits * ~batch.mask if old and batch.protected >> register.index & 1 else None
    new = None if bits is None else _bits(bits, register) * batch.mask
    if new is not None and origin and new.any():
        batch.undefined[register.index] = Undefined(compact(new if kept is None else new | kept), origin)
    elif old and kept is not None and kept.any():
        batch.undefined[register.index] = Undefined(kept, old.origin)


def _refuse(batch: Batch, instruction: Instruction, registers: list[Register], what: str) -> None:
    for register in registers:
        if (threads := _threads_with_undefined(batch, register)) is not None:
            _report(batch, instruction, threads, what, batch.undefined[register.index].origin)


def _report(batch: Batch, instruction: Instruction, threads: np.ndarray, what: str, origin: Origin) -> None:
    fault = FaultError("undefined value", f"{what}. The value comes from {origin.what}.", threads, instruction)
    batch.memory.findings.add(replace(fault.finding(batch.memory.blocks.start), origin=origin.instruction, rank=0))


def _threads_with_undefined(batch: Batch, register: Register) -> np.ndarray | None:
    if register.index not in batch.undefined:
        return None
    threads = (batch.undefined[register.index].bits != 0) & batch.mask
    return threads if threads.any() else None


def _bits_of(batch: Batch, operand: object) -> np.ndarray:
    held = batch.undefined.get(operand.index) if isinstance(operand, Register) else None
    return held.bits if held else uniform(0, np.uint8)


def _bits(value: np.ndarray, register: Register) -> np.ndarray:
    return as_type(value, element_type(register.size))


def _all_bits(register: Register) -> np.ndarray:
    return uniform(1 if register.size == 1 else -1, element_type(register.size))  # a predicate has one


def _union(values: list[np.ndarray]) -> np.ndarray:
    result = uniform(0, bool)
    for value in values:
        result = result | value
    return result
