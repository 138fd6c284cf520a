"""What else matmul/wgmma can do in its epilogue when it serves a model: kernels/matmul/wgmma_fusions.cuh.

Each is a launch function. Its call has matmul's x, w, bias, M, N and K, and what its docstring names.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from gpt2lab.ops import _matmul_wgmma as wgmma
from gpt2lab.ops._call import Call, add_op, blocks_for
from gpt2lab.ops._matmul import MATMUL
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._program import Program
from gpt2lab.runtime._tensor_map import TensorMap

Fusion = Callable[[Call], None]

_JOIN_THREADS = 64
_NORM_PARCELS = 1  # most of what residual_and_norm writes leaves from the ring, so a longer ring serves it better
_NORM_COLUMNS = 192  # a wider strip leaves too few registers for its gains and shifts
_PANEL = 32  # the floats in a row of 128 bytes


def has_fusions(variant: Variant) -> bool:
    """wgmma has, and so has an edited copy that still includes them."""
    return variant.launch is wgmma.persistent_tiles and '"matmul/wgmma_fusions.cuh"' in (variant.source or "")


def add_fusion(
    program: Program, variant: Variant, fusion: Fusion, label: str, arrays: Mapping[str, Array], **sizes: float
) -> None:
    (M, K), N = arrays["x"].shape, len(arrays["w"])
    shape = {**MATMUL.shape((M, N, K)), **sizes}
    add_op(program, MATMUL, dataclasses.replace(variant, launch=fusion), "float16", arrays, shape, label)


def logit_tile_columns(variant: Variant, M: int, V: int, multiprocessors: int) -> int:
    """How many of a row's centred logits share an offset."""
    return wgmma.tiling(variant.settings, M, V, 2, multiprocessors).columns


def qkv_and_cache(call: Call) -> None:
    """y, and from it the first T of the `keys` and `values`, (B, H, S, D)."""
    tiles = wgmma.tiling_of(call, call.N, 2)
    outputs = wgmma.parcels_of(call, call.y), call.keys, call.values
    sizes = call.M, call.N, call.K, call.T, *call.keys.shape[2:]
    wgmma.start(call, "qkv_and_cache", tiles, *outputs, *wgmma.inputs(call, tiles), *sizes, FUSION=1)


def centred_logits(call: Call) -> None:
    """The first V columns of y, in float16, less `offsets`: (tiles across, M)."""
    tiles = wgmma.tiling_of(call, call.V, 2)
    outputs = wgmma.parcels_of(call, call.y), call.offsets
    wgmma.start(call, "centred_logits", tiles, *outputs, *wgmma.inputs(call, tiles), call.M, call.V, call.K, FUSION=2)


def losses(call: Call) -> None:
    """The cross-entropy `losses` of the `targets`, among the first V columns."""
    M, tiles = call.M, wgmma.tiling_of(call, call.V, 2)
    across = blocks_for(call.V, tiles.columns)
    parts = call.scratch("target logits", (M,), np.float32), call.scratch("log sums", (across, M), np.float32)
    inputs = call.targets, *wgmma.inputs(call, tiles)
    wgmma.start(call, "summed_logits", tiles, *parts, *inputs, M, call.V, call.K, FUSION=3)
    defines = {**wgmma.defines(tiles), "FUSION": 4}
    grid = blocks_for(M, _JOIN_THREADS)
    call.launch("join_losses", grid, _JOIN_THREADS, call.losses, *parts, M, across, defines=defines)


def can_normalize(variant: Variant, M: int, N: int, multiprocessors: int) -> bool:
    """Whether `residual_and_norm` can serve: every block has one whole tile, which its ring can hold in float32."""
    tiles = wgmma.tiling(variant.settings, M, N, 2, multiprocessors, _NORM_PARCELS)
    down = blocks_for(M, tiles.rows * tiles.cluster) * tiles.cluster
    at_once = down * N == tiles.blocks * tiles.columns and tiles.blocks <= multiprocessors
    panels = tiles.stages * ((tiles.rows + tiles.columns) // tiles.rows)
    fits = tiles.rows == 64 * tiles.consumers and tiles.columns <= min(_PANEL * panels, _NORM_COLUMNS)
    return at_once and fits and N % tiles.columns == 0


def residual_and_norm(call: Call) -> None:
    """The product is added to y, and `normed` gets y's LayerNorm, with its `gain`, `shift` and `epsilon`."""
    tiles = wgmma.tiling_of(call, call.N, 2, _NORM_PARCELS)
    across = call.N // tiles.columns
    boxes = call.scratch("mailboxes", (across, tiles.blocks * tiles.rows), np.uint64, zeroed=True)
    outputs = wgmma.parcels_of(call, call.normed), wgmma.parcels_of(call, call.y), boxes
    inputs = TensorMap(call.y, (tiles.rows, _PANEL)), call.gain, call.shift, *wgmma.inputs(call, tiles)
    sizes = call.M, call.N, call.K, call.epsilon
    call._cooperate()
    wgmma.start(call, "residual_and_norm", tiles, *outputs, *inputs, *sizes, FUSION=5, ACROSS=across)
