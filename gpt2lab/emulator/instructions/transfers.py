"""The instructions that move data between registers and memory."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.arithmetic import float_function
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, Reader, raw_reader, reader
from gpt2lab.emulator.lanes import compact, side_by_side, spread, uniform
from gpt2lab.emulator.ptx.syntax import TYPES, Address, Instruction, Operand, Register, UnsupportedError, leaves
from gpt2lab.emulator.regions import WIDEST_ACCESS, Access, slot_of

decoders = Decoders()
_SPACES = "global shared shared::cta shared::cluster local const param "
_ORDERING = "weak volatile relaxed acquire release acq_rel sc cta cluster gpu sys gl "
_CACHING = "nc ca cg cs lu cv wb wt "
_CYCLES_A_READING = 4096
_ATOMIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def space_of(instruction: Instruction) -> str | None:
    """None if the address may lie in any space. A parameter is local if it belongs to a call."""
    if instruction.has("shared::cta", "shared::cluster"):
        return "shared"
    return instruction.which("global", "shared", "local", "const")


def address_of(operand: Operand) -> tuple[Reader, int]:
    """A reader of the base, and the constant offset."""
    if not isinstance(operand, Address):
        raise UnsupportedError
    return raw_reader(operand.base, TYPES["u64"]), operand.offset


def _vector_access(instruction: Instruction, kind: str, count: int) -> Access:
    width = count * instruction.dtype.itemsize
    if width > WIDEST_ACCESS:
        raise UnsupportedError
    return Access(instruction, kind, space_of(instruction), width)


def _note_poll(batch: Batch, instruction: Instruction, base: np.ndarray) -> None:
    """A thread that reads one address again and again is waiting for another. The scheduler lets that one run."""
    addresses = base.tobytes()
    is_repeat = batch.polls.get(instruction) == addresses
    batch.is_polling |= is_repeat
    batch.reads += not is_repeat
    batch.polls[instruction] = addresses


@decoders.register("ld ldu", _SPACES + _ORDERING + _CACHING + "v2 v4")
def _load(instruction: Instruction) -> Action:
    results, dtype = leaves(instruction.operands[0]), instruction.dtype
    read_base, offset = address_of(instruction.operands[1])
    access = _vector_access(instruction, "load", len(results))
    may_poll = instruction.has("volatile", "relaxed", "acquire", "cv", "cg")
    reads_data = not instruction.has("param", "const", "local")

    def load(batch: Batch) -> None:
        base = read_base(batch)
        if may_poll:
            _note_poll(batch, instruction, base)
        else:
            batch.reads += reads_data
        batch.write_vector(results, batch.memory.load(access, base, offset, batch.mask).view(dtype))

    return load


@decoders.register("st", _SPACES + _ORDERING + _CACHING + "v2 v4")
def _store(instruction: Instruction) -> Action:
    read_base, offset = address_of(instruction.operands[0])
    readers = [reader(part, instruction.dtype) for part in leaves(instruction.operands[1])]
    access = _vector_access(instruction, "store", len(readers))

    def store(batch: Batch) -> None:
        batch.memory.store(
            access, read_base(batch), offset, batch.mask, side_by_side([read(batch) for read in readers])
        )

    return store


def with_vector_atomics_split(code: list[Instruction]) -> list[Instruction]:
    """Each element of a vector is an atomic of its own."""
    split = []
    for each in code:
        if each.name not in ("atom", "red") or not each.has("v2", "v4", "v8"):
            split.append(each)
            continue
        *results, address, values = each.operands
        assert isinstance(address, Address)
        for number, value in enumerate(leaves(values)):
            place = replace(address, offset=address.offset + number * each.dtype.itemsize)
            operands = *(leaves(result)[number] for result in results), place, value
            split.append(replace(each, opcode=re.sub(r"\.v\d", "", each.opcode), operands=operands))
    return split


@decoders.register("atom red", _SPACES + _ORDERING + "noftz " + " ".join(_ATOMIC))
def _atomic(instruction: Instruction) -> Action:
    result, address, *operands = instruction.operands if instruction.has_result else (None, *instruction.operands)
    read_base, offset = address_of(address)
    readers = [reader(operand, instruction.dtype) for operand in operands]
    access = _vector_access(instruction, "atomic", 1)
    operation, kind = instruction.which(*_ATOMIC), instruction.types[-1]
    combine = _ATOMIC[str(operation)]
    if operation == "add" and ("f16" in kind or kind == "f32"):  # in global memory, a float's subnormals are flushed
        flushes = kind == "f32" and space_of(instruction) != "shared"
        combine = float_function(Instruction(f"add{'.ftz' * flushes}.{kind}"))

    def update(batch: Batch) -> None:
        base = read_base(batch)
        _note_poll(batch, instruction, base)
        values = [spread(read(batch), batch.shape) for read in readers]
        batch.write(result, batch.memory.update(access, base, offset, batch.mask, combine, values))

    return update


@decoders.register("cp", "async ca cg shared shared::cta global commit_group wait_group wait_all")
def _asynchronous_copy(instruction: Instruction) -> Action:
    """The bytes move at once. It is the race detector that holds a kernel to its waits."""
    if instruction.has("global"):
        return _start_copy(instruction)
    groups_left = instruction.operands[0] if instruction.operands else 0
    if not isinstance(groups_left, int):
        raise UnsupportedError

    def commit_or_wait(batch: Batch) -> None:
        if races := batch.memory.races:
            if instruction.has("commit_group", "wait_all"):
                races.commit_copies(batch.mask)
            if instruction.has("wait_group", "wait_all"):
                races.wait_for_copies(batch.mask, groups_left)

    return commit_or_wait


def _start_copy(instruction: Instruction) -> Action:
    destination, source, width, *rest = instruction.operands
    if not isinstance(width, int):
        raise UnsupportedError
    read_destination, destination_offset = address_of(destination)
    read_source, source_offset = address_of(source)
    amount = rest[0] if len(rest) > instruction.has("L2::cache_hint") else width
    is_ignore_flag = isinstance(amount, Register) and amount.size == 1
    read_amount = reader(amount, TYPES["pred" if is_ignore_flag else "u32"])
    write = Access(instruction, "copy", "shared", width)
    zeros = np.zeros((1, 1, 1, width), np.uint8)

    def copy(batch: Batch) -> None:
        """Reads only as many bytes as the thread asks for, and fills the rest with zeros."""
        amounts = compact(~read_amount(batch) * width if is_ignore_flag else read_amount(batch))
        data = zeros
        for size in np.unique(amounts) if amounts.size > 1 else amounts.flat:
            threads = batch.mask if amounts.size == 1 else compact(batch.mask & (amounts == size))
            if size == 0 or not threads.any():
                continue
            if size > width:
                raise FaultError("out of bounds", f"a cp.async of {width} bytes is told to read {size}.", threads)
            read = Access(instruction, "load", "global", width, unread=width - int(size))
            loaded = batch.memory.load(read, read_source(batch), source_offset, threads)
            data = loaded if amounts.size == 1 else np.where(threads[..., None], loaded, data.view(loaded.dtype))
        batch.memory.store(write, read_destination(batch), destination_offset, batch.mask, data)

    return copy


@decoders.register("isspacep", _SPACES)
def _is_in_space(instruction: Instruction) -> Action:
    result, address = instruction.operands
    read = reader(address, TYPES["u64"])

    def test(batch: Batch) -> None:
        addresses, inside = read(batch), uniform(0, bool)
        for region in batch.memory.regions.values():
            if region.space == space_of(instruction):
                slot = slot_of(region.start)
                inside = inside | (addresses >= slot.start) & (addresses < slot.stop)
        batch.write(result, inside)

    return test


@decoders.register("nanosleep")
def _sleep(instruction: Instruction) -> Action:
    """No time passes, but at the end of this lap other threads get their turn."""

    def sleep(batch: Batch) -> None:
        batch.is_polling = True

    return sleep


def read_clock(instruction: Instruction) -> Action:
    """It leaps with each reading, so that a pause is soon over."""

    def read(batch: Batch) -> None:
        batch.cycles += _CYCLES_A_READING
        batch.write(instruction.operands[0], uniform(batch.cycles, instruction.dtype))

    return read


@decoders.register("membar fence", _ORDERING + "mbarrier_init proxy async alias global shared::cta shared::cluster")
def _fence(instruction: Instruction) -> Action:
    """Every write is seen by all threads at once. It is the race detector that holds a kernel to its fences."""

    def fence(batch: Batch) -> None:
        races = batch.memory.races
        if races and instruction.has("async"):
            races.proxy_fence(batch.mask, space_of(instruction))
        elif races and not instruction.has("mbarrier_init", "proxy"):
            races.fence(batch.mask, instruction)

    return fence


@decoders.register("prefetch label", _SPACES + "L1 L2 tensormap")
def _nothing(instruction: Instruction) -> Action:
    """There is no cache."""
    return lambda batch: None


@decoders.register("createpolicy", "fractional range global")
def _cache_policy(instruction: Instruction) -> Action:
    return lambda batch: batch.write(instruction.operands[0], uniform(0, np.uint64))


@decoders.register("griddepcontrol", "launch_dependents wait")
def _overlap(instruction: Instruction) -> Action:
    """A launch has ended before the next one starts. It is the race detector that holds a kernel to the wait."""

    def wait(batch: Batch) -> None:
        if batch.memory.races and instruction.has("wait"):
            batch.memory.races.wait_for_previous_launch(batch.mask)

    return wait
