"""How matvec/staged cuts a product into blocks, and what each block keeps where."""

from dataclasses import dataclass

from gpt2lab.ops._call import blocks_for
from gpt2lab.runtime._device import Device

_BLOCK_BYTES = 96 * 1024  # of shared memory: two blocks and their sums fit on an H100's multiprocessor
_STREAMING_BYTES = 52 * 1024  # of weights, in a block that is one of many waves
_STATIC_BYTES = 8 * 1024  # set aside for barriers and the handover
_LONG_SUM = 2048
_STREAMING_WARPS = 8  # so that a multiprocessor holds two such blocks
_OTHER_REGISTERS = 32  # besides those of x and the weights


@dataclass(frozen=True)
class Tiling:
    row_tiles: int  # of 16
    column_tiles: int  # of 8
    split: int  # how many blocks share a sum
    K: int
    warps: int

    def grid(self, M: int, N: int) -> tuple[int, int, int]:
        return blocks_for(M, 16 * self.row_tiles) * blocks_for(N, 8 * self.column_tiles), 1, self.split

    @property
    def rounds(self) -> int:
        return blocks_for(self.K // self.split, 32 * self.warps)

    @property
    def in_registers(self) -> bool:
        return self.rounds * (4 * self.column_tiles + 8 * self.row_tiles) + _OTHER_REGISTERS <= self._most_registers

    @property
    def registers(self) -> int:
        """A thread's. At 12 warps, a block with its weights in registers and one without share a multiprocessor."""
        wanted = (
            self._most_registers if self.in_registers else 8 * self.row_tiles * self.rounds + 4 * self.column_tiles + 20
        )
        return min(max(8 * blocks_for(wanted, 8), 64), 512 // blocks_for(self.warps, 4) // 8 * 8, 248)

    @property
    def _most_registers(self) -> int:
        return 104 if self.warps > _STREAMING_WARPS else 128

    @property
    def weight_bytes(self) -> int:
        return 16 * self.column_tiles * (64 * blocks_for(self.K // self.split, 64) + 32)

    @property
    def shared_bytes(self) -> int:
        sums = 512 * self.warps * self.row_tiles * self.column_tiles
        return max(self.weight_bytes, sums) if self.in_registers else self.weight_bytes + sums

    @property
    def defines(self) -> dict[str, int]:
        tiles = {
            "ROW_TILES": self.row_tiles,
            "COLUMN_TILES": self.column_tiles,
            "SPLIT": self.split,
            "WARPS": self.warps,
        }
        return {**tiles, "DEPTH": self.K, "IN_REGISTERS": int(self.in_registers), "REGISTERS": self.registers}


def tiling(M: int, N: int, K: int, warps: int, device: Device) -> Tiling:
    """One block a multiprocessor, with as few rows as its weights leave room for. Failing that, waves of small ones."""
    split = 2 if K > _LONG_SUM and K % 16 == 0 and device.capability >= 90 else 1
    room = min(_BLOCK_BYTES, device.shared_bytes - _STATIC_BYTES)
    most_rows = min(blocks_for(M, 16), 2)
    for row_tiles in range(1, most_rows + 1):
        across = max(device.multiprocessors // (blocks_for(M, 16 * row_tiles) * split), 1)
        least = blocks_for(N, 8 * across)
        whole = [each for each in (least, least + 1) if N % (8 * each) == 0]  # these leave no block half empty
        for column_tiles in [*whole, least]:
            if (fitted := Tiling(row_tiles, column_tiles, split, K, warps)).shared_bytes <= room:
                return fitted
    small = [Tiling(most_rows, column_tiles, split, K, min(warps, _STREAMING_WARPS)) for column_tiles in (4, 3, 2, 1)]
    return next(
        (each for each in small if each.weight_bytes <= _STREAMING_BYTES and each.shared_bytes <= room), small[-1]
    )
