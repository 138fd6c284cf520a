"""How matmul/wgmma covers y: its tiles follow from the shape, wherever a parameter is left at 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpt2lab._errors import KernelError
from gpt2lab.ops._call import Call, blocks_for
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._tensor_map import TensorMap

PARAMETERS = {
    "BLOCK_M": (0, 64, 128, 256),  # 0: chosen by the shape
    "BLOCK_N": (0, 64, 128, 192, 256),
    "STAGES": (0, 1, 2, 3, 4),  # 0: as many as fit
    "CONSUMERS": (2, 1),
    "PERSISTENT": (1, 0),
    "PINGPONG": (1, 0),
    "CLUSTER": (2, 1),
}

# These follow kernels/matmul/wgmma_tiles.cuh.
_BLOCK_K, _WARPGROUP, _PARCEL_ROWS, _ROW_BYTES = 64, 128, 16, 128
_SHARED_BYTES, _BARRIER_BYTES = 227 * 1024, 256
_MOST_STAGES, _MOST_PARCELS = 8, 4
_MOST_SUMS = 192  # of a thread's 232 registers
_TILES = ((128, 192), (128, 128), (128, 96), (128, 64), (64, 64), (64, 32))


@dataclass(frozen=True)
class Tiling:
    """The parameters in force for one shape."""

    rows: int
    columns: int
    stages: int
    consumers: int
    pingpong: bool
    cluster: int
    blocks: int

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * _ROW_BYTES

    @property
    def parcel_bytes(self) -> int:
        """Of one parcel for each consumer warp."""
        return 4 * self.consumers * _PARCEL_ROWS * _ROW_BYTES

    @property
    def parcels(self) -> int:
        room = _SHARED_BYTES - _BARRIER_BYTES - self.stages * self.stage_bytes
        return max(1, min(room // self.parcel_bytes, _MOST_PARCELS))

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.parcels * self.parcel_bytes + _BARRIER_BYTES


def tiling(
    settings: Mapping[str, int], M: int, N: int, out_bytes: int, multiprocessors: int, parcels: int = 2
) -> Tiling:
    """`out_bytes` is the size of an element of y. The ring leaves room for at least `parcels` parcels a warp."""
    _check(settings)
    fitting = [(rows, columns) for rows, columns in _TILES if columns * out_bytes % _ROW_BYTES == 0]
    tiles = [(settings["BLOCK_M"] or rows, settings["BLOCK_N"] or columns) for rows, columns in fitting]

    def cost(tile: tuple[int, int]) -> float:
        """Waves of tiles, times the cycles of a step: the tensor cores' or, for a small tile, the loads'."""
        rows, columns = tile
        waves = blocks_for(blocks_for(M, rows) * blocks_for(N, columns), multiprocessors)
        return waves * max(rows * columns / 32, 2.3 * (rows + columns))

    rows, columns = min(tiles, key=cost)
    down, across = blocks_for(M, rows), blocks_for(N, columns)
    cluster = settings["CLUSTER"] if down % settings["CLUSTER"] == 0 or down > 16 else 1
    count = blocks_for(down, cluster) * cluster * across
    blocks = min(count, multiprocessors // cluster * cluster) if settings["PERSISTENT"] else count
    # Taking turns needs a second tile, and registers for a whole one.
    pingpong = bool(settings["PINGPONG"]) and count > blocks and rows * columns <= _MOST_SUMS * _WARPGROUP
    consumers = settings["CONSUMERS"] if pingpong or rows > 64 else 1
    if rows * columns > _MOST_SUMS * _WARPGROUP * consumers:
        raise KernelError(
            f"A consumer of matmul/wgmma has registers for {_MOST_SUMS * _WARPGROUP:,} sums, so {consumers} cannot "
            f"hold a tile of {rows} x {columns}. Choose a smaller BLOCK_M or BLOCK_N."
        )
    room = _SHARED_BYTES - _BARRIER_BYTES - parcels * 4 * consumers * _PARCEL_ROWS * _ROW_BYTES
    stages = settings["STAGES"] or min(room // ((rows + columns) * _ROW_BYTES), _MOST_STAGES)
    return Tiling(rows, columns, stages, consumers, pingpong, cluster, blocks)


def tiling_of(call: Call, N: int, out_bytes: int, parcels: int = 2) -> Tiling:
    settings = {name: getattr(call, name) for name in PARAMETERS}
    return tiling(settings, call.M, N, out_bytes, call.multiprocessors, parcels)


def persistent_tiles(call: Call) -> None:
    tiles = tiling_of(call, call.N, call.y.itemsize)
    start(call, "matmul", tiles, parcels_of(call, call.y), *inputs(call, tiles), call.M, call.N, call.K)


def parcels_of(call: Call, y: Array) -> TensorMap:
    return TensorMap(y.reshape(call.M, -1), (_PARCEL_ROWS, _ROW_BYTES // y.itemsize))


def inputs(call: Call, tiles: Tiling) -> tuple[Any, ...]:
    x = TensorMap(call.x.reshape(call.M, call.K), (tiles.rows, _BLOCK_K))
    return x, TensorMap(call.w, (tiles.columns // tiles.cluster, _BLOCK_K)), call.bias


def start(call: Call, kernel: str, tiles: Tiling, *arguments: Any, **more_defines: int) -> None:
    threads = (tiles.consumers + 1) * _WARPGROUP
    all_defines = {**defines(tiles), **more_defines}
    call.launch(kernel, tiles.blocks, threads, *arguments, shared_bytes=tiles.shared_bytes, defines=all_defines)


def defines(tiles: Tiling) -> dict[str, int]:
    return {
        "BLOCK_M": tiles.rows,
        "BLOCK_N": tiles.columns,
        "STAGES": tiles.stages,
        "PARCELS": tiles.parcels,
        "CONSUMERS": tiles.consumers,
        "PINGPONG": int(tiles.pingpong),
        "CLUSTER": tiles.cluster,
    }


def _check(settings: Mapping[str, int]) -> None:
    for name in "BLOCK_M", "BLOCK_N":
        if settings[name] not in PARAMETERS[name]:
            sides = ", ".join(map(str, PARAMETERS[name][1:]))
            raise KernelError(f"{name} of matmul/wgmma must be one of {sides}, or 0 to choose by the shape.")
    if settings["CONSUMERS"] > 2 or settings["CLUSTER"] > 2 or settings["STAGES"] > _MOST_STAGES:
        raise KernelError(f"matmul/wgmma takes CONSUMERS and CLUSTER of 1 or 2, and up to {_MOST_STAGES} STAGES.")
