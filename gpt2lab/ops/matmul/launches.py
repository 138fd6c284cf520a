"""How each rung of the matmul ladder covers y with blocks."""

import numpy as np

from gpt2lab.errors import KernelError
from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.linear import operands
from gpt2lab.runtime import cublas
from gpt2lab.runtime.device import Action, Device

_MOST_PARTIAL_BYTES = 256 << 20


def rows_along_x(call: Call) -> None:
    grid = blocks_for(call.M, call.TILE), blocks_for(call.N, call.TILE)
    call.launch("matmul", grid, (call.TILE, call.TILE), *operands(call))


def one_warp_per_run(call: Call) -> None:
    grid = blocks_for(call.N, 32), blocks_for(call.M, call.WARPS)
    call.launch("matmul", grid, (32, call.WARPS), *operands(call))


def one_thread_per_output(call: Call) -> None:
    grid = blocks_for(call.N, call.TILE), blocks_for(call.M, call.TILE)
    call.launch("matmul", grid, (call.TILE, call.TILE), *operands(call))


def many_outputs_per_thread(call: Call) -> None:
    threads = blocks_for(call.BLOCK_M, call.THREAD_M) * blocks_for(call.BLOCK_N, call.THREAD_N)
    call.launch("matmul", _output_tiles(call, call.M), threads, *operands(call))


def fragments_per_warp(call: Call) -> None:
    call.launch("matmul", _output_tiles(call, call.M), _warps(call), *operands(call))


def one_block_per_tile(call: Call, stages: int = 1) -> None:
    shared_bytes = stages * _stage_bytes(call)
    call.launch("matmul", _output_tiles(call, call.M), _warps(call), *operands(call), shared_bytes=shared_bytes)


def ring_of_stages(call: Call) -> None:
    one_block_per_tile(call, call.STAGES)


def several_blocks_per_tile(call: Call) -> None:
    """The partial sums of a long prompt's logits would take gigabytes, so a large y is done a band at a time."""
    columns, rows = _output_tiles(call, call.M)
    tile_floats = call.SPLITS * call.BLOCK_M * call.BLOCK_N
    rows = max(1, min(rows, _MOST_PARTIAL_BYTES // (4 * tile_floats * columns)))
    partials = call.scratch("partial sums", (rows * columns, tile_floats), np.float32)
    arrivals = call.scratch("arrivals", (rows * columns,), np.uint32, zeroed=True)
    y, x = call.y.reshape(call.M, call.N), call.x.reshape(call.M, call.K)
    band = rows * call.BLOCK_M
    for first in range(0, call.M, band):
        M = min(band, call.M - first)
        call.launch(
            "matmul",
            (*_output_tiles(call, M), call.SPLITS),
            _warps(call),
            *(y[first : first + M], x[first : first + M], call.w, call.bias, M, call.N, call.K),
            *(partials, arrivals),
            shared_bytes=call.STAGES * _stage_bytes(call),
        )


def cutlass_tiles(call: Call) -> None:
    """CUTLASS is slow to compile, so the residual add is an argument, and shares the kernel of the logits."""
    residual = call.epilogue == "residual"
    call.launch(
        "matmul",
        _output_tiles(call, call.M),
        32 * blocks_for(call.BLOCK_M, call.WARP_M) * blocks_for(call.BLOCK_N, call.WARP_N),
        *operands(call),
        float(residual),
        shared_bytes=call.STAGES * _stage_bytes(call),
        defines={"EPILOGUE": 0} if residual else None,
    )


def cublas_call(call: Call) -> None:
    """One call, bias included. cuBLAS wants the bias in y's dtype, so for float16 it is rounded once, now."""
    memory = call.scratch("workspace", (cublas.WORKSPACE_BYTES + cublas.WORKSPACE_ALIGNMENT,), np.uint8)

    def prepare(device: Device) -> Action:
        if any(device.address(array) % 16 for array in (call.y, call.x, call.w, call.bias)):
            raise KernelError("matmul/cublas needs every array to start at a multiple of 16 bytes.")
        bias = call.bias
        if bias.dtype != call.y.dtype:
            bias = device.upload(device.download(bias).astype(call.y.dtype))
        skipped = -device.address(memory) % cublas.WORKSPACE_ALIGNMENT
        workspace = memory[skipped : skipped + cublas.WORKSPACE_BYTES]
        y, x = call.y.reshape(call.M, call.N), call.x.reshape(call.M, call.K)
        return cublas.prepare_linear(y, x, call.w, bias, workspace)

    call.call_library(prepare)


def _output_tiles(call: Call, M: int) -> tuple[int, int]:
    return blocks_for(call.N, call.BLOCK_N), blocks_for(M, call.BLOCK_M)


def _warps(call: Call) -> tuple[int, int, int]:
    return 32, call.WARPS_N, call.WARPS_M


def _stage_bytes(call: Call) -> int:
    return (call.BLOCK_M + call.BLOCK_N) * call.BLOCK_K * 2
