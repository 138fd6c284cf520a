"""How matmul/wgmma is launched, plain and fused. Its tiles follow from the shape, wherever a parameter is 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from gpt2lab.errors import KernelError
from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.variant import Fusion, Shape
from gpt2lab.runtime.device import Array, Device
from gpt2lab.runtime.launch import TensorMap

PARAMETERS = {
    "BLOCK_M": (0, 64, 128, 256),  # 0: chosen by the shape
    "BLOCK_N": (0, 64, 128, 192, 256),
    "STAGES": (0, 1, 2, 3, 4),  # 0: as many as fit
    "CONSUMERS": (2, 1),
    "PERSISTENT": (1, 0),
    "PINGPONG": (1, 0),
    "CLUSTER": (2, 1),
}
_parameter_values = itemgetter(*PARAMETERS)

# These follow kernels/matmul/wgmma_tiles.cuh.
_BLOCK_K, _WARPGROUP, _EPILOGUE_ROWS, _ROW_BYTES = 64, 128, 16, 128
_SHARED_BYTES = 226 * 1024  # for the ring and the epilogue tiles. The barriers are in a block's last kilobyte
_MOST_STAGES, _MOST_EPILOGUE_TILES = 16, 4
_MOST_SUMS = 192  # of a thread's 232 registers
_FEW_ROWS = 256  # up to here, few blocks share a tile of weights, so each waits for DRAM
_TILES = ((128, 192), (128, 128), (128, 96), (128, 64), (64, 64), (64, 32))

# These follow kernels/matmul/wgmma_fusions.cuh and wgmma_norm.cuh.
_JOIN_THREADS = 64
_NORM_EPILOGUE_TILES = 1  # residual_and_norm writes mostly from the ring, so a longer ring serves it better
_NORM_COLUMNS = 192  # a wider tile leaves too few registers for its gains and shifts
_PANEL = 32  # the floats in a row of 128 bytes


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
    def epilogue_bytes(self) -> int:
        """Of one epilogue tile for each consumer warp."""
        return 4 * self.consumers * _EPILOGUE_ROWS * _ROW_BYTES

    @cached_property
    def epilogue_tiles(self) -> int:
        room = _SHARED_BYTES - self.stages * self.stage_bytes
        return max(1, min(room // self.epilogue_bytes, _MOST_EPILOGUE_TILES))

    @cached_property
    def shared_bytes(self) -> int:
        barrier_bytes = 256 * blocks_for(8 * (2 * self.stages + self.consumers), 256)
        return self.stages * self.stage_bytes + self.epilogue_tiles * self.epilogue_bytes + barrier_bytes


def tiling(
    settings: Mapping[str, int], M: int, N: int, out_bytes: int, multiprocessors: int, epilogue_tiles: int = 2
) -> Tiling:
    """`out_bytes` is the size of an element of y. The ring leaves room for at least that many epilogue tiles a warp."""
    return _tiling(_parameter_values(settings), M, N, out_bytes, multiprocessors, epilogue_tiles)


@lru_cache(maxsize=1024)  # every layer asks the same
def _tiling(
    values: tuple[int, ...], M: int, N: int, out_bytes: int, multiprocessors: int, epilogue_tiles: int
) -> Tiling:
    settings = dict(zip(PARAMETERS, values, strict=True))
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
    room = _SHARED_BYTES - epilogue_tiles * 4 * consumers * _EPILOGUE_ROWS * _ROW_BYTES
    stages = settings["STAGES"] or min(room // ((rows + columns) * _ROW_BYTES), _MOST_STAGES)
    return Tiling(rows, columns, stages, consumers, pingpong, cluster, blocks)


def persistent_tiles(call: Call) -> None:
    _FUSED_LAUNCHES.get(call.epilogue, _plain)(call)


def _plain(call: Call) -> None:
    tiles = _tiling_of(call, call.N, call.y.itemsize)
    _launch(call, "matmul", tiles, _output_map(call, call.y), *_inputs(call, tiles), call.M, call.N, call.K)


def _kv_cache(call: Call) -> None:
    tiles = _tiling_of(call, call.N, 2)
    outputs = _output_map(call, call.y), call.keys, call.values
    sizes = call.M, call.N, call.K, call.T, call.S, call.D
    _launch(call, "qkv_and_cache", tiles, *outputs, *_inputs(call, tiles), *sizes, FUSION="FUSE_KV_CACHE")


def _centred_logits(call: Call) -> None:
    """The columns that share an offset are those of one tile."""
    tiles = _tiling_of(call, call.V, 2)
    if tiles.columns != call.G:
        tiles = _tiling_of(call, call.V, 2, BLOCK_N=call.G)
    outputs = _output_map(call, call.y), call.offsets
    _launch(
        call,
        "centred_logits",
        tiles,
        *outputs,
        *_inputs(call, tiles),
        call.M,
        call.V,
        call.K,
        FUSION="FUSE_CENTRED_LOGITS",
    )


def _logit_group(shape: Shape, device: Device) -> Shape:
    return {"G": tiling(shape, shape["M"], shape["V"], 2, device.multiprocessors).columns}


def _loss(call: Call) -> None:
    M, tiles = call.M, _tiling_of(call, call.V, 2)
    across = blocks_for(call.V, tiles.columns)
    parts = call.scratch("target logits", (M,), np.float32), call.scratch("partials", (across, M, 2), np.float32)
    inputs = call.targets, *_inputs(call, tiles)
    _launch(call, "summed_logits", tiles, *parts, *inputs, M, call.V, call.K, FUSION="FUSE_LOSS")
    defines: dict[str, int | str] = {**_defines(tiles), "FUSION": "JOIN_LOSSES"}
    grid = blocks_for(M, _JOIN_THREADS)
    call.launch("join_losses", grid, _JOIN_THREADS, call.losses, call.gaps, *parts, M, across, defines=defines)


def _residual_layernorm(call: Call) -> None:
    if not _all_tiles_run_at_once({**_settings(call), "M": call.M, "N": call.N}, call.device):
        raise KernelError(f"matmul/wgmma cannot fuse residual_layernorm at M={call.M}, N={call.N} with these tiles.")
    tiles = _tiling_of(call, call.N, 2, _NORM_EPILOGUE_TILES)
    across = call.N // tiles.columns
    boxes = call.scratch("mailboxes", (across, tiles.blocks * tiles.rows), np.uint64, zeroed=True)
    outputs = _output_map(call, call.normed), _output_map(call, call.y), boxes
    inputs = TensorMap(call.y, (tiles.rows, _PANEL)), call.gain, call.shift, *_inputs(call, tiles)
    arguments = *outputs, *inputs, call.M, call.N, call.K, call.epsilon
    _launch(call, "residual_and_norm", tiles, *arguments, cooperative=True, FUSION="FUSE_LAYERNORM", ACROSS=across)


def _all_tiles_run_at_once(shape: Shape, device: Device) -> bool:
    """A LayerNorm needs that: every block has one whole tile, which its ring can hold in float32."""
    M, N = shape["M"], shape["N"]
    tiles = tiling(shape, M, N, 2, device.multiprocessors, _NORM_EPILOGUE_TILES)
    down = blocks_for(M, tiles.rows * tiles.cluster) * tiles.cluster
    at_once = down * N == tiles.blocks * tiles.columns and tiles.blocks <= device.multiprocessors
    panels = tiles.stages * ((tiles.rows + tiles.columns) // tiles.rows)
    fits = tiles.rows == 64 * tiles.consumers and tiles.columns <= min(_PANEL * panels, _NORM_COLUMNS)
    return at_once and fits and N % tiles.columns == 0


FUSIONS = (
    Fusion("kv_cache", lambda shape, device: shape["D"] % 8 == 0),  # it moves 8 halves at a time
    Fusion("residual_layernorm", _all_tiles_run_at_once),
    Fusion("centred_logits", choose=_logit_group),
    Fusion("loss"),
)
_FUSED_LAUNCHES = {
    "kv_cache": _kv_cache,
    "residual_layernorm": _residual_layernorm,
    "centred_logits": _centred_logits,
    "loss": _loss,
}


def _settings(call: Call) -> dict[str, int]:
    return {name: getattr(call, name) for name in PARAMETERS}


def _tiling_of(call: Call, N: int, out_bytes: int, epilogue_tiles: int = 2, **changes: int) -> Tiling:
    return tiling(_settings(call) | changes, call.M, N, out_bytes, call.multiprocessors, epilogue_tiles)


def _output_map(call: Call, y: Array) -> TensorMap:
    return TensorMap(y.reshape(call.M, -1), (_EPILOGUE_ROWS, _ROW_BYTES // y.itemsize))


def _inputs(call: Call, tiles: Tiling) -> tuple[Any, ...]:
    x = TensorMap(call.x.reshape(call.M, call.K), (tiles.rows, _BLOCK_K))
    return x, TensorMap(call.w, (tiles.columns // tiles.cluster, _BLOCK_K)), call.bias


def _launch(
    call: Call, kernel: str, tiles: Tiling, *arguments: Any, cooperative: bool = False, **more_defines: int | str
) -> None:
    call.launch(
        kernel,
        tiles.blocks,
        (tiles.consumers + 1) * _WARPGROUP,
        *arguments,
        shared_bytes=tiles.shared_bytes,
        defines={**_defines(tiles), **more_defines, **({"FEW_ROWS": 1} if call.M <= _FEW_ROWS else {})},
        cooperative=cooperative,
    )


def _defines(tiles: Tiling) -> dict[str, int]:
    return {
        "BLOCK_M": tiles.rows,
        "BLOCK_N": tiles.columns,
        "STAGES": tiles.stages,
        "EPILOGUE_TILES": tiles.epilogue_tiles,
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
