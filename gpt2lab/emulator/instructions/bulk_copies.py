"""The copy engine, or TMA: one thread has it move a tile of a tensor map, or a run of bytes.

The bytes move at once, and are counted at the mbarrier at once. It is analysis/engines.py that holds a kernel to its
waits. Arrays here have a row for each thread that starts a copy.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpt2lab.emulator.analysis.shadow import Origin
from gpt2lab.emulator.cluster import in_block, resolved
from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, Reader, reader
from gpt2lab.emulator.instructions.mbarriers import Barriers, access_to_barrier
from gpt2lab.emulator.instructions.transfers import address_of
from gpt2lab.emulator.lanes import EVERYONE, WARP, compact, spread, uniform
from gpt2lab.emulator.ptx.syntax import TYPES, Address, Instruction, Operand, UnsupportedError
from gpt2lab.emulator.regions import Access, Pieces, element_type, slot_of
from gpt2lab.emulator.tiles import PIECE, MappedArray, swizzled

decoders = Decoders()
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_SPACES = "global", "shared", "shared::cta", "shared::cluster"
_TILE_ALIGNMENT = 128  # in shared memory
_NO_ARRIVAL = uniform(0, np.int64)


@decoders.register(
    "cp",
    "async bulk tensor tile 1d 2d 3d 4d 5d reduce noftz prefetch L2 mbarrier::complete_tx::bytes multicast::cluster "
    f"bulk_group commit_group wait_group read {' '.join([*_SPACES, *_REDUCTIONS])}",
)
def _bulk_copy(instruction: Instruction) -> Action:
    if instruction.has("prefetch"):
        return lambda batch: None
    if instruction.has("commit_group", "wait_group"):
        return commit_or_wait(instruction)
    return _Copy(instruction).run


def commit_or_wait(instruction: Instruction) -> Action:
    """For a group of bulk stores, or of wgmmas."""
    groups_left, of_wgmmas = instruction.operands[0] if instruction.operands else 0, instruction.name == "wgmma"
    if not isinstance(groups_left, int):
        raise UnsupportedError

    def run(batch: Batch) -> None:
        if engines := batch.memory.races and batch.memory.races.engines:
            if instruction.has("commit_group"):
                engines.close_group(batch.mask, of_wgmmas)
            else:
                engines.wait_for_groups(batch.mask, groups_left, of_wgmmas)
                if not of_wgmmas and not instruction.has("read"):
                    engines.wait_for_writes(batch.mask, groups_left)

    return run


@dataclass(frozen=True)
class _Starters:
    """The threads that start copies."""

    batch: Batch
    blocks: np.ndarray
    threads: np.ndarray

    def __getitem__(self, rows: np.ndarray | list[int]) -> "_Starters":
        return _Starters(self.batch, self.blocks[rows], self.threads[rows])

    def held(self, value: np.ndarray) -> np.ndarray:
        return spread(value, self.batch.shape)[self.blocks, self.threads // WARP, self.threads % WARP].astype(np.int64)

    @property
    def mask(self) -> np.ndarray:
        mask = np.zeros(self.batch.shape, bool)
        mask[self.blocks, self.threads // WARP, self.threads % WARP] = True
        return mask

    def refuse(self, rows: np.ndarray, kind: str, detail: str) -> None:
        if rows.any():
            raise FaultError(kind, detail, self[rows.reshape(-1)].mask)


class _Copy:
    def __init__(self, instruction: Instruction) -> None:
        self._instruction = instruction
        target, source, *rest = instruction.operands
        self._to_global, self._from_global = (word == "global" for word in instruction.modifiers if word in _SPACES)
        self._reduction = _REDUCTIONS.get(instruction.which(*_REDUCTIONS) or "")
        if self._reduction and (not self._to_global or "bf16" in instruction.types):
            raise UnsupportedError
        self._read_target, self._read_source = _address_reader(target), _address_reader(source)
        tile = target if self._to_global else source
        assert isinstance(tile, Address)
        self._read_corner = [reader(each, TYPES["s32"]) for each in reversed(tile.coordinates)]
        self._read_size = reader(0 if tile.coordinates else rest.pop(0), TYPES["u32"])
        self._read_barrier = None if self._to_global else _address_reader(rest.pop(0))
        self._read_ranks = reader(rest[0], TYPES["u16"]) if instruction.has("multicast::cluster") else None
        self._barrier_access = access_to_barrier(instruction)

    def run(self, batch: Batch) -> None:
        for starters in self._alike(batch):
            if self._to_global:
                self._store(starters)
            else:
                self._load(starters)

    def _alike(self, batch: Batch) -> Iterator[_Starters]:
        """Those that move as many bytes between the same two arrays."""
        everyone = _Starters(batch, *np.nonzero(spread(batch.mask, batch.shape).reshape(batch.shape[0], -1)))
        operands = (everyone.held(read(batch)) for read in (self._read_target, self._read_source, self._read_size))
        rows = defaultdict(list)
        for row, (target, source, size) in enumerate(zip(*(each.tolist() for each in operands), strict=True)):
            rows[slot_of(target), slot_of(source), size].append(row)
        return (everyone[each] for each in rows.values())

    def _load(self, starters: _Starters) -> None:
        batch, memory = starters.batch, starters.batch.memory
        assert self._read_barrier is not None
        target, barrier = self._read_target(batch), self._read_barrier(batch)
        if self._from_global:
            source, size, swizzle = self._in_global(starters, self._read_source(batch), "load")
        else:
            size, swizzle = self._size(starters), PIECE
            source = self._in_shared(starters, self._read_source(batch), "load", size, swizzle, barrier)
        values, bits, origin = _fetched(starters, source, size)
        for rows, tile, landed in self._destinations(starters, target, barrier):
            pieces = self._in_shared(starters[rows], tile, "store", size, swizzle, landed)
            if pieces:
                memory.store_pieces(pieces, values[rows], None if bits is None else bits[rows], origin)
                if memory.traffic and source and self._read_corner:
                    memory.traffic.record_tile(source, pieces, self._map(starters)[0], memory.blocks)
            named = Barriers(batch, self._barrier_access, landed, 0, compact(starters[rows].mask))
            named.advance(_NO_ARRIVAL, uniform(-size, np.int64))

    def _destinations(
        self, starters: _Starters, target: np.ndarray, barrier: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each block that a copy may go to: which copies do, and their addresses of the tile and the barrier."""
        if self._read_ranks is None:
            yield np.arange(len(starters.blocks)), target, barrier
            return
        ranks, cluster = starters.held(self._read_ranks(starters.batch)), starters.batch.memory.cluster
        detail = f"its multicast names a block that a cluster of {cluster} does not have."
        starters.refuse(ranks >> cluster != 0, "out of bounds", detail)
        for rank in range(cluster):
            if len(rows := np.flatnonzero(ranks >> rank & 1)):
                yield rows, in_block(target, rank, cluster), in_block(barrier, rank, cluster)

    def _store(self, starters: _Starters) -> None:
        batch, memory = starters.batch, starters.batch.memory
        target, size, swizzle = self._in_global(starters, self._read_target(batch), "store")
        source = self._in_shared(starters, self._read_source(batch), "load", size, swizzle)
        values, bits, origin = _fetched(starters, source, size)
        if target is None or source is None:
            return
        mapped = self._map(starters)[0] if self._read_corner else None
        if memory.traffic and mapped:
            memory.traffic.record_tile(source, target, mapped, memory.blocks)
        element = element_type(target.access.width)
        values, bits = values.view(element), None if bits is None else bits.view(element)
        if self._reduction:
            kind = np.dtype(np.float16) if "f16" in self._instruction.types else None
            dtype = mapped.array.dtype if mapped else kind or self._instruction.dtype
            memory.reduce_pieces(target, values, bits, origin, self._reduction, dtype)
        else:
            memory.store_pieces(target, values, bits, origin)

    def _size(self, starters: _Starters) -> int:
        size = starters.held(self._read_size(starters.batch))
        detail = f"a bulk copy moves a multiple of {PIECE} bytes, not {size[0]}."
        starters.refuse(size % PIECE != 0, "misaligned access", detail)
        detail = f"a bulk copy of {size[0]:,} bytes is larger than any block's shared memory."
        starters.refuse(size >> 18 != 0, "out of bounds", detail)
        return int(size[0])

    def _map(self, starters: _Starters) -> tuple[MappedArray, int]:
        """Also the address of its array."""
        addresses = starters.held((self._read_target if self._to_global else self._read_source)(starters.batch))
        region = starters.batch.memory.region_at(int(addresses[0]))
        if region is None or region.mapped is None or (addresses != region.start).any():
            detail = (
                "its bulk copy is not given the address of a tensor map. Pass a TensorMap to a parameter that is "
                "`const __grid_constant__`, and hand that on by reference."
            )
            raise FaultError("tensor map misuse", detail, starters.mask)
        return region.mapped

    def _in_global(self, starters: _Starters, base: np.ndarray, kind: str) -> tuple[Pieces | None, int, int]:
        """The pieces, if any of them exist. Then a copy's size and swizzle in shared memory."""
        if not self._read_corner:
            size, swizzle, width, inside = self._size(starters), PIECE, PIECE, EVERYONE
            addresses = starters.held(base)[:, None] + np.arange(0, size, PIECE)
        else:
            mapped, start = self._map(starters)
            corners = np.stack([starters.held(read(starters.batch)) for read in self._read_corner], axis=1)
            self._check_corners(starters, mapped, corners)
            offsets, exists = mapped.locate(corners)
            size, swizzle, width, addresses = mapped.tile_bytes, mapped.swizzle, mapped.width, start + offsets
            inside = EVERYONE if exists.all() else exists[:, None]
        if not size or not inside.any():
            return None, size, swizzle
        access = Access(self._instruction, "atomic" if self._reduction else kind, "global", width)
        pieces = starters.batch.memory.pieces(access, addresses[:, None], starters.blocks, starters.threads, inside)
        return pieces, size, swizzle

    def _check_corners(self, starters: _Starters, mapped: MappedArray, corners: np.ndarray) -> None:
        if corners.shape[1] != len(mapped.box):
            detail = f"it names a tile by {corners.shape[1]} coordinates, and the map has {len(mapped.box)} axes."
            raise FaultError("tensor map misuse", detail, starters.mask)
        detail = f"a tile must start at a multiple of {PIECE} bytes within its row. The column is the first coordinate."
        starters.refuse(corners[:, -1] * mapped.array.itemsize % PIECE != 0, "misaligned access", detail)
        if self._to_global:
            starters.refuse(corners.min(axis=1) < 0, "out of bounds", "it stores a tile at a negative coordinate.")

    def _in_shared(
        self,
        starters: _Starters,
        base: np.ndarray,
        kind: str,
        size: int,
        swizzle: int,
        barrier: np.ndarray | None = None,
    ) -> Pieces | None:
        if not size:
            return None
        memory = starters.batch.memory
        starts, owners = resolved(starters.held(base), starters.blocks, memory.cluster)
        if self._read_corner:
            detail = f"a tile must start at a multiple of {_TILE_ALIGNMENT} bytes in shared memory."
            starters.refuse(starts % _TILE_ALIGNMENT != 0, "misaligned access", detail)
        addresses = swizzled(starts[:, None, None] + np.arange(0, size, PIECE), swizzle)
        access = Access(self._instruction, kind, "shared", PIECE)
        pieces = memory.pieces(access, addresses, starters.blocks, starters.threads, owners=owners)
        if barrier is None:
            return pieces
        barriers, homes = resolved(starters.held(barrier), starters.blocks, memory.cluster)
        if kind == "store":
            starters.refuse(
                homes != owners, "mbarrier misuse", "a copy's mbarrier must lie in the block that it fills."
            )
        return replace(pieces, barriers=(barriers[:, None, None], homes[:, None, None]))


def _fetched(
    starters: _Starters, source: Pieces | None, size: int
) -> tuple[np.ndarray, np.ndarray | None, Origin | None]:
    """Each copy's pieces, with zeros for what lies outside an array. Then their undefined bits, if any."""
    memory = starters.batch.memory
    if source is None:
        return np.zeros((len(starters.blocks), 1, size // PIECE), element_type(PIECE)), None, None

    def whole(values: np.ndarray) -> np.ndarray:
        if source.pointer.mask.size > 1:
            values = np.where(source.pointer.mask, values, np.zeros((), values.dtype))
        return values.view(element_type(PIECE))

    memory.met_undefined = None
    values = whole(memory.load_pieces(source))
    origin, memory.met_undefined = memory.met_undefined, None
    return values, whole(memory.undefined_in(source)) if origin else None, origin


def _address_reader(operand: Operand) -> Reader:
    read_base, offset = address_of(operand)
    return (lambda batch: read_base(batch).astype(np.int64) + offset) if offset else read_base
