"""Tensor cores: ldmatrix, stmatrix, mma.sync and wmma.

A fragment is a matrix spread over a warp's registers, one register to a tile of 8 rows. Lane l holds row l // 4 of
the tile, and the (l % 4)-th quarter of that row: two halves or one tf32 of an operand, two floats of a result.
The second operand is held transposed, so that for both a row runs along K.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions import exact_wmma
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, as_type, raw_reader, reader
from gpt2lab.emulator.instructions.floats import halves, narrow, widen
from gpt2lab.emulator.instructions.transfers import address_of, space_of
from gpt2lab.emulator.lanes import LANE, WARP, by_lane, common_shape, side_by_side
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, Operand, UnsupportedError, leaves
from gpt2lab.emulator.regions import Access

decoders = Decoders()
_WORD = TYPES["u32"]
_WMMA_SHAPES = "m16n16k16 m16n16k8 m32n8k16 m8n32k16 m8n8k4"
_MATRICES_KEPT = {"a": 8, "b": 16, "c": 64}


def _transposed(tiles: np.ndarray) -> np.ndarray:
    """Transpose 8 x 8 tiles of halves. The last axis holds each tile's 32 words."""
    elements = halves(tiles).reshape(*tiles.shape[:-1], 8, 8)
    return np.ascontiguousarray(elements.swapaxes(-1, -2)).view(np.uint32).reshape(tiles.shape)


@decoders.register("ldmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def _load_tiles(instruction: Instruction) -> Action:
    """Each group of eight lanes points at the eight rows of one tile."""
    results = leaves(instruction.operands[0])
    read_base, offset = address_of(instruction.operands[1])
    access, pointing = Access(instruction, "load", "shared", 16), 8 * len(results) > LANE

    def load(batch: Batch) -> None:
        mask = batch.mask if len(results) == 4 else batch.mask & pointing
        rows = by_lane(batch.memory.load(access, read_base(batch), offset, mask)).view(np.uint32)
        if rows[0, 0].tobytes() == rows[-1, 0].tobytes() and (rows == rows[0]).all():
            rows = rows[:1]  # the blocks of a matmul often share an operand
        tiles = rows.reshape(*rows.shape[:2], 4, WARP)[:, :, : len(results)]
        batch.write_vector(results, (_transposed(tiles) if instruction.has("trans") else tiles).swapaxes(2, 3))

    return load


@decoders.register("stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def _store_tiles(instruction: Instruction) -> Action:
    read_base, offset = address_of(instruction.operands[0])
    readers = [reader(register, _WORD) for register in leaves(instruction.operands[1])]
    access, pointing = Access(instruction, "store", "shared", 16), 8 * len(readers) > LANE

    def store(batch: Batch) -> None:
        values = [read(batch) for read in readers] * (4 // len(readers))
        tiles = np.ascontiguousarray(by_lane(side_by_side(values)).swapaxes(2, 3))
        rows = (_transposed(tiles) if instruction.has("trans") else tiles).reshape(*tiles.shape[:2], WARP, 4)
        mask = batch.mask if len(readers) == 4 else batch.mask & pointing
        batch.memory.store(access, read_base(batch), offset, mask, rows)

    return store


@decoders.register("movmatrix", "sync aligned m8n8 trans")
def _transpose_tile(instruction: Instruction) -> Action:
    read = reader(instruction.operands[1], _WORD)
    return lambda batch: batch.write(instruction.operands[0], _transposed(by_lane(read(batch))))


@dataclass(frozen=True)
class _Matrix:
    """A fragment gathered into (blocks, warps, rows, columns).

    The batch keeps it for a while, under the identities of the register values: it is usually wanted again soon.
    """

    elements: np.ndarray
    values: list[np.ndarray]  # kept alive, so that their identities stay their own

    @cached_property
    def is_zero(self) -> bool:
        return not self.elements.any()

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.elements).all())

    def keep(self, batch: Batch, role: str) -> "_Matrix":
        kept = batch.matrices[role]
        if len(kept) == _MATRICES_KEPT[role]:
            del kept[next(iter(kept))]
        kept[tuple(map(id, self.values))] = self
        return self


def _operand(registers: list[Operand], role: str, kind: str) -> Callable[[Batch], _Matrix]:
    """A reader of "a" as 16 x K, or of "b" as K x 8. The order along K is shuffled, but alike in both."""
    readers, tiles_down = [raw_reader(register, _WORD) for register in registers], 2 if role == "a" else 1

    def read(batch: Batch) -> _Matrix:
        values = [read(batch) for read in readers]
        if known := batch.matrices[role].get(tuple(map(id, values))):
            return known
        warps = common_shape(*values)[:2]
        words = np.empty((*warps, tiles_down, WARP, len(values) // tiles_down), np.uint32)
        for index, value in enumerate(values):
            words[:, :, index % tiles_down, :, index // tiles_down] = as_type(value, _WORD)
        bits = words.view(TYPES[kind]).reshape(*warps, 8 * tiles_down, -1)
        # BLAS multiplies such small matrices fastest if both lie in memory column by column.
        elements = widen(np.ascontiguousarray(bits.swapaxes(2, 3)) if role == "a" else bits, kind).swapaxes(2, 3)
        return _Matrix(elements, values).keep(batch, role)

    return read


def _accumulator(batch: Batch, values: list[np.ndarray], kind: str) -> np.ndarray:
    if known := batch.matrices["c"].pop(tuple(map(id, values)), None):
        return known.elements
    words = by_lane(side_by_side([as_type(value, _WORD) for value in values]))
    floats = words.view(np.float32) if kind == "f32" else widen(words.view(np.uint16), kind)
    warps = floats.shape[:2]
    return floats.reshape(*warps, WARP, 2, 2).swapaxes(2, 3).reshape(*warps, 16, 8)


def _multiply(d: list[Operand], a: list[Operand], b: list[Operand], c: list[Operand], types: list[str]) -> Action:
    """d = a b + c for a 16 x 8 result."""
    d_type, a_type, b_type, c_type = types
    if {a_type, b_type} - {"f16", "bf16", "tf32"}:
        raise UnsupportedError
    read_a, read_b = _operand(a, "a", a_type), _operand(b, "b", b_type)
    read_c = [raw_reader(register, _WORD) for register in c]

    def multiply(batch: Batch) -> None:
        left, right, values = read_a(batch), read_b(batch), [read(batch) for read in read_c]
        # Where a few tokens fill a tall tile, most of the products are of padding.
        if not (left.is_zero and right.is_finite and d_type == c_type):
            sums = left.elements @ right.elements + _accumulator(batch, values, c_type)
            pairs = sums.reshape(*sums.shape[:2], 2, WARP, 2)
            if d_type == "f32":
                values = [pairs[:, :, tile, :, column] for tile in (0, 1) for column in (0, 1)]
                _Matrix(sums, values).keep(batch, "c")
            else:
                values = [narrow(pairs[:, :, tile], d_type).view(np.uint32)[..., 0] for tile in (0, 1)]
        for register, value in zip(d, values, strict=True):
            batch.write(register, value)

    return multiply


@decoders.register("mma", "sync aligned m16n8k4 m16n8k8 m16n8k16 row col")
def _mma(instruction: Instruction) -> Action:
    d, a, b, c = map(leaves, instruction.operands)
    return _multiply(d, a, b, c, instruction.types)


@decoders.register(
    "wmma", f"load store mma a b c d sync aligned row col rn satfinite global shared shared::cta {_WMMA_SHAPES}"
)
def _wmma(instruction: Instruction) -> Action:
    """A result is two of mma's: side by side for 16 x 16, and one above the other for 32 x 8. 8 x 32 is its transpose.

    An f16 operand has eight registers, of which those that it does not need repeat the others.
    """
    if exact_wmma.EXACT_TYPES.issuperset(instruction.types):
        is_product = instruction.has("mma")
        return exact_wmma.multiply(instruction) if is_product else exact_wmma.move(instruction, _rows(instruction))
    if set(instruction.types) - {"f16", "bf16", "tf32", "f32"} or instruction.has("satfinite"):
        raise UnsupportedError
    if not instruction.has("mma"):
        return _move_fragment(instruction)
    d, a, b, c = map(leaves, instruction.operands)
    types = instruction.types
    if len(types) == 2:
        types = [types[0], "f16", "f16", types[1]]
    if instruction.has("m8n32k16"):
        a, b = b, a
    second = (a[4:], b[:2]) if instruction.has("m32n8k16", "m8n32k16") else (a[:4], b[2:4])
    left = _multiply(d[: len(d) // 2], a[:4], b[:2], c[: len(c) // 2], types)
    right = _multiply(d[len(d) // 2 :], *second, c[len(c) // 2 :], types)

    def multiply(batch: Batch) -> None:
        left(batch)
        right(batch)

    return multiply


def _pieces(instruction: Instruction) -> tuple[list[Callable[[np.ndarray], np.ndarray]], int, bool]:
    """Cut a wmma load or store into the accesses that the hardware makes.

    Gives for each access the lanes' elements as a function of the stride, the words that a lane moves in one, and
    whether the tiles lie transposed in memory.
    """
    is_second, kind = instruction.has("b"), instruction.types[-1]
    along_rows = instruction.has("col") == is_second
    each = 1 if kind == "tf32" else 2  # the elements of a tile that a lane holds
    corners = [(8 * down, 4 * each * across) for across in (0, 1) for down in (0, 1)]
    if instruction.has("m32n8k16", "m8n32k16"):
        if instruction.has("c", "d"):
            corners, along_rows = [(8 * down, 0) for down in range(4)], along_rows != instruction.has("m8n32k16")
        elif is_second == instruction.has("m8n32k16"):
            corners += [(top + 16, left) for top, left in corners]
        else:
            corners = corners[::2]
    elif is_second:
        corners.sort()
    row, column = LANE // 4, LANE % 4 * each
    is_16_bit = TYPES[kind].itemsize == 2
    if along_rows:
        places = [(top + row, left + column) for top, left in corners]
    elif is_16_bit:
        places = [(left + row, top + column) for top, left in corners]
    else:
        places = [(left + column + element, top + row) for top, left in corners for element in range(each)]

    def at(line: np.ndarray, position: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return lambda stride: line * stride + position

    words = 2 if along_rows and kind == "f32" else 1
    return [at(*place) for place in places], words, is_16_bit and not along_rows


def _rows(instruction: Instruction) -> Callable[[Batch], tuple[np.ndarray, np.ndarray]]:
    """A reader of the address of a wmma tile's first row, and of its stride in elements."""
    if len(instruction.operands) < 3:
        raise UnsupportedError
    read_base, offset = address_of(instruction.operands[not instruction.has("store")])
    read_stride, size = reader(instruction.operands[2], TYPES["s32"]), instruction.dtype.itemsize

    def read(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        base, stride = read_base(batch).astype(np.int64) + offset, read_stride(batch)
        misaligned = batch.mask & ((base | stride * size) % 16 != 0)
        if misaligned.any():
            raise FaultError(
                "misaligned access", "each row of a wmma tile must start at a multiple of 16 bytes.", misaligned
            )
        return base, stride

    return read


def _move_fragment(instruction: Instruction) -> Action:
    is_store, size, read_rows = instruction.has("store"), instruction.dtype.itemsize, _rows(instruction)
    registers = leaves(instruction.operands[is_store])
    readers = [reader(register, _WORD) for register in registers]
    pieces, words, is_transposed = _pieces(instruction)
    access = Access(instruction, "store" if is_store else "load", space_of(instruction), 4 * words)

    def move(batch: Batch) -> None:
        base, stride = read_rows(batch)
        for index, piece in enumerate(pieces):
            addresses = base + piece(stride) * size
            if is_store:
                values = [read(batch) for read in readers[index * words : (index + 1) * words]]
                vector = side_by_side([_transposed(by_lane(values[0]))] if is_transposed else values)
                batch.memory.store(access, addresses, 0, batch.mask, vector)
            else:
                vector = batch.memory.load(access, addresses, 0, batch.mask).view(np.uint32)
                if is_transposed:
                    vector = _transposed(vector[..., 0])[..., None]
                for first in range(index * words, len(registers), len(pieces) * words):
                    batch.write_vector(registers[first : first + words], vector)

    return move
