"""Hopper's wgmma: four warps multiply 64 rows, from shared memory or their registers, by a tile in shared memory.

The sums are there at once. It is analysis/engines.py and execution/unfinished.py that hold a kernel to its waits.
Arrays here have a row for each warpgroup that takes part. Each warp holds 16 rows as the fragments of tensor.py.
"""

import re
from collections import defaultdict

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, as_type, reader
from gpt2lab.emulator.instructions.bulk_copies import commit_or_wait
from gpt2lab.emulator.instructions.floats import narrow, widen
from gpt2lab.emulator.lanes import WARP, WARPGROUP, any_along, compact, spread
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, Operand, Register, UnsupportedError, leaves
from gpt2lab.emulator.regions import Access, Pieces, Region
from gpt2lab.emulator.tiles import DESCRIBED_BYTES, PIECE, described_pieces

decoders = Decoders()
_WORD = TYPES["u32"]
_WARPS = WARPGROUP // WARP
_SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16))
_SUMS_KEPT, _TILES_KEPT = 4, 512


@decoders.register("wgmma", f"mma_async fence commit_group wait_group sync aligned {_SHAPES}")
def _wgmma(instruction: Instruction) -> Action:
    if instruction.has("fence"):
        return lambda batch: None
    return _Product(instruction).run if instruction.has("mma_async") else commit_or_wait(instruction)


def whole_warpgroups(mask: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """The threads whose whole warpgroup is in the mask. If that is all of them, the mask itself."""
    warps = spread(~any_along(~mask, (2,))[..., 0], (len(mask), shape[1]))
    count = shape[1] // _WARPS * _WARPS
    whole = np.zeros((*warps.shape, 1), bool)
    whole[:, :count, 0] = (
        warps[:, :count].reshape(len(mask), -1, _WARPS).all(axis=2).repeat(_WARPS, axis=1) if count else 0
    )
    return compact(whole) if (mask & ~whole).any() else mask


class _Warpgroups:
    """Those that run the instruction."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.blocks, first_warps = np.nonzero(spread(batch.mask[..., 0], batch.shape[:2])[:, ::_WARPS])
        self.warps = first_warps[:, None] * _WARPS + np.arange(_WARPS)
        self.index = self.blocks[:, None], self.warps

    def held(self, value: np.ndarray) -> np.ndarray:
        """By warpgroup, warp and lane."""
        return spread(value, self.batch.shape)[self.index]

    def fault(self, row: int, kind: str, detail: str) -> FaultError:
        threads = np.zeros(self.batch.shape, bool)
        threads[self.blocks[row], self.warps[row]] = True
        return FaultError(kind, detail, threads)


class _Product:
    def __init__(self, instruction: Instruction) -> None:
        self._sum_type, self._kind, other = instruction.types
        if self._kind != other or other not in ("f16", "bf16", "tf32"):
            raise UnsupportedError
        self._columns = int(re.findall(r"m64n(\d+)", instruction.opcode)[0])
        sums, a, b, adds, a_sign, b_sign, *transposed = instruction.operands
        self._sums = [each.index for each in leaves(sums) if isinstance(each, Register)]
        self._read_adds, self._negates = reader(adds, TYPES["pred"]), a_sign != b_sign
        a_is_transposed, b_is_transposed = map(bool, [0, 0, *transposed][-2:])
        self._read_a = [reader(each, _WORD) for each in a] if isinstance(a, tuple) else []
        self._a = None if self._read_a else _Operand(instruction, a, 64, a_is_transposed, _WARPS)
        self._b = _Operand(instruction, b, self._columns, b_is_transposed, 1)

    def run(self, batch: Batch) -> None:
        groups = _Warpgroups(batch)
        a = widen(self._a.load(groups) if self._a else self._from_registers(groups), self._kind)
        product = (-a if self._negates else a) @ widen(self._b.load(groups), self._kind).swapaxes(1, 2)
        # From (warp, upper or lower 8 rows, row, fragment, lane of 4, element) to registers of (warp, lane).
        parts = product.reshape(len(a), _WARPS, 2, 8, -1, 4, 2)
        words = self._gathered(batch)
        old, adds = words[:, *groups.index], self._read_adds(batch)
        if self._sum_type == "f32":
            new, before = parts.transpose(4, 2, 6, 0, 1, 3, 5).reshape(old.shape), old.view(np.float32)
        else:
            new = parts.transpose(4, 2, 0, 1, 3, 5, 6).reshape(*old.shape, 2)
            before = widen(old[..., None].view(np.uint16), "f16")
        if adds.all():
            new = new + before
        elif adds.any():
            new = np.where(groups.held(adds).reshape(new.shape[1:4] + (1,) * (new.ndim - 4)), new + before, new)
        new = new if self._sum_type == "f32" else np.ascontiguousarray(narrow(new, "f16"))
        words[:, *groups.index] = new.view(_WORD).reshape(old.shape)

        values, kept = list(words.view(np.float32) if self._sum_type == "f32" else words), batch.matrices["sums"]
        for index, value in zip(self._sums, values, strict=True):
            batch.registers[index] = value  # the other threads' values are in it
        if len(kept) == _SUMS_KEPT:
            del kept[next(iter(kept))]
        kept[tuple(map(id, values))] = words, values

    def _gathered(self, batch: Batch) -> np.ndarray:
        """A copy of the sums' registers in all threads, as one array. The last wgmma has usually left them as one."""
        values = [batch.registers[index] for index in self._sums]
        if known := batch.matrices["sums"].pop(tuple(map(id, values)), None):
            return known[0].copy()
        words = np.empty((len(values), *batch.shape), _WORD)
        for index, value in enumerate(values):
            words[index] = as_type(value, _WORD)
        return words

    def _from_registers(self, groups: _Warpgroups) -> np.ndarray:
        words = np.stack([groups.held(read(groups.batch)) for read in self._read_a])
        rows = words.reshape(2, 2, -1, _WARPS, 8, 4).transpose(2, 3, 1, 4, 0, 5).reshape(-1, 64, 8)
        return np.ascontiguousarray(rows).view(TYPES[self._kind])


class _Operand:
    """A tile in shared memory. It is cut into `parts`, one for each warp, or else every warp reads all of it."""

    def __init__(
        self, instruction: Instruction, descriptor: Operand, rows: int, is_transposed: bool, parts: int
    ) -> None:
        self._read, self._access = reader(descriptor, TYPES["u64"]), Access(instruction, "load", "shared", PIECE)
        self._rows, self._is_transposed, self._parts = rows, is_transposed, parts
        self._dtype = TYPES[instruction.types[-1]]

    def load(self, groups: _Warpgroups) -> np.ndarray:
        """The bits of its elements, by warpgroup, row and k."""
        batch = groups.batch
        descriptors = self._read(batch)
        key, known = (
            (self, descriptors.shape, descriptors.tobytes(), batch.mask.shape, batch.mask.tobytes()),
            batch.tiles,
        )
        if key not in known:
            if len(known) == _TILES_KEPT:
                del known[next(iter(known))]
            known[key] = self._locate(groups, groups.held(descriptors))
        tiles = np.empty((len(groups.blocks), self._rows * 2 * PIECE // self._dtype.itemsize), self._dtype)
        for rows, pieces in known[key]:
            tiles[rows] = batch.memory.load_pieces(pieces).view(self._dtype).reshape(len(rows), -1)
        if self._is_transposed:
            tiles = tiles.reshape(len(tiles), -1, 16, 8).swapaxes(2, 3)
        return tiles.reshape(len(tiles), self._rows, -1)

    def _locate(self, groups: _Warpgroups, descriptors: np.ndarray) -> list[tuple[list[int], Pieces]]:
        """For each shared array, the warpgroups that read it and their pieces."""
        if (differ := (descriptors != descriptors[:, :1, :1]).any(axis=(1, 2))).any():
            detail = "the threads of its warpgroup give different descriptors. All 128 must describe the same tile."
            raise groups.fault(int(differ.argmax()), "descriptor misuse", detail)
        memory, found = groups.batch.memory, defaultdict[Region, dict[int, np.ndarray]](dict)
        arrays = [each for each in memory.regions.values() if each.space == "shared"]
        for row, descriptor in enumerate(descriptors[:, 0, 0].tolist()):
            start = (descriptor & 0x3FFF) * PIECE
            region = next((each for each in arrays if 0 <= start - each.start % DESCRIBED_BYTES < each.size), None)
            if region is None:
                detail = (
                    f"its descriptor {descriptor:#x} starts at byte {start:,} of shared memory, which is in no array. "
                    "The low 14 bits are the shared address divided by 16."
                )
                raise groups.fault(row, "descriptor misuse", detail)
            offsets = described_pieces(descriptor, self._rows, self._is_transposed).reshape(self._parts, -1)
            found[region][row] = offsets + region.start // DESCRIBED_BYTES * DESCRIBED_BYTES
        located = []
        for tiles in found.values():
            rows, addresses = list(tiles), np.stack(list(tiles.values()))
            located.append(
                (rows, memory.pieces(self._access, addresses, groups.blocks[rows], groups.warps[rows] * WARP))
            )
        return located
