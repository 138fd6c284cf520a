"""Moves, logic, shifts and the other instructions that rearrange bits."""

from collections.abc import Callable

import numpy as np

from gpt2lab.emulator.instructions.batch import Action, Decoders, elementwise, raw_reader, reader
from gpt2lab.emulator.lanes import side_by_side
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, UnsupportedError

decoders = Decoders()
_WORD = TYPES["u32"]
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _unsigned(value: np.ndarray) -> np.ndarray:
    return value.view(f"u{value.itemsize}")


def _bit_length(value: np.ndarray) -> np.ndarray:
    for distance in (1, 2, 4, 8, 16, 32):
        value = value | value >> distance
    return np.bitwise_count(value).astype(np.uint32)


def reversed_bits(value: np.ndarray) -> np.ndarray:
    return _REVERSED_BYTES[value.byteswap()[..., None].view(np.uint8)].view(value.dtype)[..., 0]


_SIMPLE: dict[str, Callable[..., np.ndarray]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": lambda value: (value == 0).astype(value.dtype),
    "popc": lambda value: np.bitwise_count(value).astype(np.uint32),
    "clz": lambda value: 8 * value.itemsize - _bit_length(value),
    "brev": reversed_bits,
}


@decoders.register(" ".join(_SIMPLE))
def _simple(instruction: Instruction) -> Action:
    return elementwise(instruction, _SIMPLE[instruction.name])


@decoders.register("mov cvta", "to global shared shared::cta shared::cluster local const param")
def _move(instruction: Instruction) -> Action:
    (result, source), dtype = instruction.operands, instruction.dtype
    if isinstance(source, tuple):
        readers = [reader(part, np.dtype(f"u{dtype.itemsize // len(source)}")) for part in source]
        return lambda batch: batch.write(result, side_by_side([read(batch) for read in readers]).view(dtype)[..., 0])
    if isinstance(result, tuple):
        read, parts, part_type = reader(source, dtype), list(result), np.dtype(f"u{dtype.itemsize // len(result)}")
        return lambda batch: batch.write_vector(parts, read(batch)[..., None].view(part_type))
    read = raw_reader(source, dtype)
    return lambda batch: batch.write(result, read(batch))


@decoders.register("shl shr")
def _shift(instruction: Instruction) -> Action:
    """NumPy, like PTX, shifts every bit out when the distance is the width or more."""
    shift, dtype = np.left_shift if instruction.name == "shl" else np.right_shift, instruction.dtype
    if isinstance(distance := instruction.operands[2], int) and 0 <= distance < 64:
        return elementwise(instruction, lambda a, _: shift(a, distance), [dtype, _WORD])
    return elementwise(instruction, lambda a, by: shift(a, np.minimum(by, 64).astype(dtype)), [dtype, _WORD])


@decoders.register("shf", "l r wrap clamp")
def _funnel_shift(instruction: Instruction) -> Action:
    def shift(low: np.ndarray, high: np.ndarray, distance: np.ndarray) -> np.ndarray:
        distance = np.minimum(distance, 32) if instruction.has("clamp") else distance & 31
        both = high.astype(np.uint64) << 32 | low
        return (both >> (32 - distance if instruction.has("l") else distance)).astype(np.uint32)

    return elementwise(instruction, shift)


@decoders.register("bfe")
def _extract_field(instruction: Instruction) -> Action:
    dtype = instruction.dtype

    def extract(value: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 255).astype(dtype), (length & 255).astype(dtype)
        spare = 8 * dtype.itemsize - np.minimum(length, 8 * dtype.itemsize)
        return value >> start << spare >> spare  # the last shift copies the sign of a signed field

    return elementwise(instruction, extract, [dtype, _WORD, _WORD])


@decoders.register("bfi")
def _insert_field(instruction: Instruction) -> Action:
    dtype = instruction.dtype

    def insert(field: np.ndarray, value: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        place = (dtype.type(1) << (length & 255)) - 1 << (start & 255)
        return value & ~place | field << (start & 255) & place

    return elementwise(instruction, insert, [dtype, dtype, _WORD, _WORD])


@decoders.register("bfind", "shiftamt")
def _find_top_bit(instruction: Instruction) -> Action:
    def find(value: np.ndarray) -> np.ndarray:
        length = _bit_length(_unsigned(np.where(value < 0, ~value, value)))
        found = 8 * value.itemsize - length if instruction.has("shiftamt") else length - 1
        return np.where(length == 0, 0xFFFFFFFF, found)

    return elementwise(instruction, find)


@decoders.register("prmt")
def _permute_bytes(instruction: Instruction) -> Action:
    def permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
        both = high.astype(np.uint64) << 32 | low
        chosen = []
        for position in range(4):
            choice = selector >> 4 * position
            byte = (both >> (choice & 7) * 8).astype(np.int8)
            chosen.append(byte >> ((choice >> 3 & 1) * 7).astype(np.int8))  # bit 3 asks for the byte's sign alone
        return side_by_side(chosen).view(np.uint32)[..., 0]

    return elementwise(instruction, permute)


@decoders.register("lop3")
def _truth_table(instruction: Instruction) -> Action:
    table = instruction.operands[-1]
    if not isinstance(table, int):
        raise UnsupportedError

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(instruction, look_up)


@decoders.register("mul24 mad24", "lo hi")
def _multiply_24_bits(instruction: Instruction) -> Action:
    def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray | int = 0) -> np.ndarray:
        product = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return (product >> 16 if instruction.has("hi") else product).astype(a.dtype) + c

    return elementwise(instruction, multiply)


@decoders.register("dp4a dp2a", "lo hi")
def _dot_product_with_bytes(instruction: Instruction) -> Action:
    """dp2a takes the two halves of a, and the lower or the higher two bytes of b."""
    first, second = ("i" if kind == "s32" else "u" for kind in instruction.types)
    size, taken = (
        (1, np.s_[:]) if instruction.name == "dp4a" else (2, np.s_[2:] if instruction.has("hi") else np.s_[:2])
    )

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        products = a[..., None].view(f"{first}{size}").astype(np.int32) * b[..., None].view(f"{second}1")[..., taken]
        return products.sum(axis=-1).astype(c.dtype) + c

    return elementwise(instruction, dot)
