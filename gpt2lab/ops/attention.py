"""attention: every token of a sequence attends to those before it."""

import math

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import PEAK, SCORE_DATA, ArraySpec, Op, peak_index, random
from gpt2lab.ops.softmax import (
    MASK_OPTIONS,
    SOFTMAX,
    mask_scalars,
    masked_softmax,
    visible,
    visible_pairs,
    window_and_sinks,
)
from gpt2lab.ops.variant import Shape, Variant, one_of, with_tensor_cores
from gpt2lab.runtime.launch import TensorMap

QKV = ArraySpec(
    "qkv", "in", "B * T, 3 * H * D", holds="a row is a token's H queries, then its H keys, then its H values"
)

_CACHED_BYTES = 25 << 20  # half of a Hopper GPU's L2


def split_heads(qkv: np.ndarray, B: int, T: int, H: int, D: int) -> np.ndarray:
    """Queries, keys and values, each (B, H, T, D), from rows that hold all three side by side."""
    return qkv.reshape(B, T, 3, H, D).transpose(2, 0, 3, 1, 4)


def reference(
    y: np.ndarray, qkv: np.ndarray, *, B: int, T: int, H: int, D: int, window: int | None, sinks: int, **_: object
) -> None:
    q, k, v = split_heads(qkv, B, T, H, D)
    mask = visible(np.arange(T), T, window, sinks)
    for b, h in np.ndindex(B, H):
        scores = q[b, h] @ k[b, h].T / math.sqrt(D)
        y.reshape(B, T, H, D)[b, :, h] = masked_softmax(scores, mask) @ v[b, h]


def random_qkv(shape: Shape, real: np.dtype, generator: np.random.Generator) -> np.ndarray:
    """The kind of data describes the scores, so it is planted in one dimension of queries and keys."""
    B, T, H, D = (shape[size] for size in "BTHD")
    qkv = random(generator, (B * T, 3, H, D), real)
    if shape["data"] != "normal":
        qkv[:, 0, :, 0] = 16
    if shape["data"] == "outliers":
        qkv[::37, 1, :, 0] = 6 * math.sqrt(D)  # a score of 96, whose exponential overflows float32
    if shape["data"] == "negative":
        qkv[:, 1, :, 0] = -7 * math.sqrt(D)
    if shape["data"] == "peaks":
        qkv[::2, 0, :, 0] = 0
        qkv[:, 1, :, 0] = 0
        if T > 8:  # a few tokens are a decode step's new ones, whose peak lies in the cache
            qkv[peak_index(T) :: T, 1, :, 0] = PEAK / 16 * math.sqrt(D)
    return qkv.reshape(B * T, 3 * H * D)


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    return {"qkv": random_qkv(shape, real, generator)}


def scores_in_memory(call: Call) -> None:
    B, T, H, D = call.B, call.T, call.H, call.D
    mask = window_and_sinks(call, T)
    scores = call.scratch("scores", (B * H, T, T), np.float32)
    probabilities = call.scratch("probabilities", (B * H, T, T), call.precision)
    grid = blocks_for(scores.size, call.THREADS)
    call.launch("score_keys", grid, call.THREADS, scores, call.qkv, B, T, H, D, *mask)
    shape = {"H": B * H, "T": T, "window": call.window, "sinks": call.sinks}
    call.run_op(SOFTMAX, {"probabilities": probabilities, "scores": scores}, shape)
    grid = blocks_for(call.y.size, call.THREADS)
    call.launch("mix_values", grid, call.THREADS, call.y, probabilities, call.qkv, B, T, H, D, *mask)


def eight_lanes_per_query(call: Call) -> None:
    groups = 4 * call.WARPS
    queries = groups * call.ROWS
    call.launch(
        "attention",
        (call.B * call.H, blocks_for(call.T, queries)),
        (8, groups),
        *(call.y, call.qkv, call.T, call.H, *window_and_sinks(call, call.T)),
        shared_bytes=4 * ((queries + 2 * call.KEYS) * (call.D + 4) + queries * (call.KEYS + 8)),
        defines={"HEAD_SIZE": call.D},
    )


def one_block_per_query_tile(call: Call) -> None:
    queries = call.WARPS * call.ROW_TILES * 16
    call.launch(
        "attention",
        (call.B * call.H, blocks_for(call.T, queries)),
        (32, call.WARPS),
        *(call.y, call.qkv, call.T, call.H, *window_and_sinks(call, call.T)),
        shared_bytes=(queries + 4 * call.KEYS) * call.D * 2,
        defines={"HEAD_SIZE": call.D},
    )


def resident_blocks_take_jobs(call: Call) -> None:
    """Every key is read many times, so a large batch goes in bands of sequences whose keys and values stay in L2."""
    B, T, H, D = call.B, call.T, call.H, call.D
    bands = min(B, blocks_for(2 * B * T * H * D * 2, _CACHED_BYTES))
    jobs = blocks_for(B, bands) * blocks_for(T, 64)  # of one head in one band
    y = TensorMap(call.y.reshape(B, T, H * D), (1, 16, D))
    qkv = TensorMap(call.qkv.reshape(B, T, 3 * H * D), (1, 64, D))
    call.launch(
        "attention",
        (H, min(jobs, max(1, call.BLOCKS * call.multiprocessors // H)), bands),
        128 + 32,
        *(y, qkv, B, T, *window_and_sinks(call, T)),
        shared_bytes=(3 + 2 * call.STAGES) * 64 * D * 2 + (2 + call.STAGES) * 16,
    )


ATTENTION = Op(
    name="attention",
    summary="Causal self-attention over B sequences of T tokens, with H heads of size D.",
    formula=(
        "For each row b and head h, where q[t], k[t] and v[t] are the D numbers qkv[b * T + t][0, 1 or 2][h]:\n"
        "y[b * T + t][h] = the sum over the keys j that t sees of softmax_j(q[t] . k[j] / sqrt(D)) * v[j]"
    ),
    scalars=lambda shape: mask_scalars(shape, "T"),
    sizes=("B", "T", "H", "D"),
    options={**MASK_OPTIONS, "data": SCORE_DATA},
    arrays=[
        ArraySpec("y", "out", "B * T, H * D"),
        QKV,
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: 4 * shape["B"] * shape["H"] * shape["D"] * visible_pairs(shape),
    least_bytes=lambda shape, real: 4 * real * shape["B"] * shape["T"] * shape["H"] * shape["D"],
    teaching_shape={"B": 1, "T": 128, "H": 1, "D": 64},
    awkward_shapes=[
        {"B": 1, "T": 1, "H": 1, "D": 64},
        {"B": 2, "T": 5, "H": 2, "D": 7},
        {"B": 2, "T": 33, "H": 3, "D": 16, "data": "negative"},
        {"B": 1, "T": 65, "H": 2, "D": 32, "window": 0},
        {"B": 1, "T": 129, "H": 1, "D": 64, "data": "outliers"},
        {"B": 1, "T": 270, "H": 1, "D": 16, "window": 40},
        {"B": 1, "T": 270, "H": 1, "D": 16, "window": 5, "sinks": 4},
    ],
    large_shapes=[
        {"B": 2, "T": 70, "H": 3, "D": 64},
        {"B": 1, "T": 3, "H": 25, "D": 64},
        {"B": 33, "T": 2, "H": 1, "D": 16},
        {"B": 1, "T": 200, "H": 2, "D": 64, "window": 20, "sinks": 70},
        {"B": 1, "T": 420, "H": 1, "D": 16, "window": 130, "sinks": 133},
        {"B": 1, "T": 1024, "H": 1, "D": 16, "data": "peaks"},
    ],
    real_shapes={
        "prefill": {"B": 4, "T": 1024, "H": 12, "D": 64},
        "windowed": {"B": 4, "T": 1024, "H": 12, "D": 64, "window": 128, "sinks": 4},
    },
    variants=[
        Variant(
            name="naive",
            idea="Write every score to memory, take their softmax, then mix the values: three kernels.",
            parameters={"THREADS": (256, 128, 512)},
            uses=("softmax",),
            launch=scores_in_memory,
        ),
        Variant(
            name="flash_simt",
            idea="Stream tiles of keys past the queries with an online softmax, so no score goes to global memory.",
            parent="naive",
            parameters={"WARPS": (4, 2, 8), "ROWS": (4, 2, 8), "KEYS": (32, 16, 64)},
            constraints=(one_of("D", 16, 32, 64),),
            launch=eight_lanes_per_query,
        ),
        Variant(
            name="flash",
            idea="Stream tiles of keys past the queries on tensor cores; the scores never leave registers.",
            parent="flash_simt",
            parameters={"WARPS": (4, 8), "ROW_TILES": (2, 1), "KEYS": (64, 32, 128)},
            precisions=("float16",),
            constraints=(one_of("D", 16, 32, 64),),
            alignment=16,
            suits=with_tensor_cores,
            launch=one_block_per_query_tile,
        ),
        Variant(
            name="flash_hopper",
            idea="Feed wgmma from a ring that the TMA fills, and take the softmax while the products run.",
            parent="flash",
            parameters={"BLOCKS": (3, 2, 1), "STAGES": (3, 2), "OVERLAP": (1, 0), "SLACK": (8, 0)},
            precisions=("float16",),
            min_arch=90,
            max_arch=90,
            constraints=(one_of("D", 64),),
            alignment=16,
            launch=resident_blocks_take_jobs,
        ),
    ],
    fastest=("flash_hopper", "flash", "flash_simt", "naive"),
)
