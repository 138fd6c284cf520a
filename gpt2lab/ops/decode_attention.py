"""decode_attention: new tokens join the KV cache, and attend to it."""

import math

import numpy as np

from gpt2lab.ops.attention import QKV, random_qkv, split_heads
from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import SCORE_DATA, ArraySpec, Op, choice
from gpt2lab.ops.softmax import MASK_OPTIONS, mask_scalars, masked_softmax, visible, window_and_sinks
from gpt2lab.ops.variant import Shape, Variant, one_of, with_room_to_overlap

_PARTS_BYTES = 8192  # of shared memory, for the warps' softmaxes


def reference(
    y: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    qkv: np.ndarray,
    starts: np.ndarray,
    *,
    T: int,
    window: int | None,
    sinks: int,
    **_: object,
) -> None:
    """Row b has starts[b] tokens in the cache already."""
    B, H, _S, D = keys.shape
    q, k, v = split_heads(qkv, B, T, H, D)
    for b, start in enumerate(starts):
        end = start + T
        keys[b, :, start:end], values[b, :, start:end] = k[b], v[b]
        scores = q[b] @ keys[b, :, :end].swapaxes(1, 2) / math.sqrt(D)
        probabilities = masked_softmax(scores, visible(np.arange(start, end), end, window, sinks))
        y.reshape(B, T, H, D)[b] = (probabilities @ values[b, :, :end]).swapaxes(0, 1)


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    B, T, S, H, D = (shape[size] for size in "BTSHD")
    _, keys, values = split_heads(random_qkv({**shape, "T": S}, real, generator), B, S, H, D)
    starts = np.linspace(S - T, 0 if shape["ragged"] else S - T, B).astype(np.int32)
    keys, values = keys.copy(), values.copy()
    for b, start in enumerate(starts):  # nobody clears a cache, so a weight of 0 does not make its unused end harmless
        keys[b, :, start:] = values[b, :, start:] = np.nan
    return {"keys": keys, "values": values, "qkv": random_qkv(shape, real, generator), "starts": starts}


def keys_seen(shape: Shape) -> int:
    """By one head of all rows, with a full cache."""
    most = shape["S"] if shape["window"] is None else shape["window"] + 1 + shape["sinks"]
    return shape["B"] * min(shape["S"], most)


def one_block_per_head(call: Call) -> None:
    call.launch(
        "decode_attention",
        (call.B * call.T, call.H),
        call.THREADS,
        *(call.y, call.keys, call.values, call.qkv, call.starts),
        *(call.T, call.S, call.H, call.D, *window_and_sinks(call, call.S)),
        shared_bytes=16 * blocks_for(call.S, 4),  # the compiler reads the scores four at a time, past the last too
    )


def one_block_per_run_of_keys(call: Call) -> None:
    rows, splits = call.B * call.T, blocks_for(call.S, call.KEYS)
    partials = call.scratch("partials", (rows, call.H, splits, call.D + 2), np.float32)
    arrivals = call.scratch("arrivals", (rows, call.H), np.uint32, zeroed=True)
    call.launch(
        "decode_attention",
        (rows, call.H, splits),
        call.THREADS,
        *(call.y, call.keys, call.values, partials, arrivals, call.qkv, call.starts),
        *(call.T, call.S, call.H, *window_and_sinks(call, call.S)),
        defines={"HEAD_SIZE": call.D},
    )


def one_ring_per_warp(call: Call) -> None:
    blocks, tile_bytes = call.B * call.H, 4 * call.KEYS * call.D
    warps, stages = call.WARPS, call.STAGES
    # A block that has a multiprocessor to itself takes more warps, each with fewer tiles, if there is room for them.
    more, fewer = min(4 * warps, 16), blocks_for(stages, 2)
    if blocks <= call.multiprocessors and more * fewer * tile_bytes < call.device.shared_bytes - _PARTS_BYTES:
        warps, stages = more, fewer
    elif blocks > 4 * call.multiprocessors and stages % 2 == 0:  # in many waves, short blocks leave a short tail
        warps, stages = 2 * warps, fewer
    call.launch(
        "decode_attention",
        blocks,
        (32, warps),
        *(call.y, call.keys, call.values, call.qkv, call.starts),
        *(call.S, call.H, *window_and_sinks(call, call.S)),
        shared_bytes=warps * stages * tile_bytes,
        defines={"HEAD_SIZE": call.D, "WARPS": warps, "STAGES": stages},
    )


DECODE_ATTENTION = Op(
    name="decode_attention",
    summary="Append T new tokens a row to a KV cache with room for S, and let them attend to it.",
    formula=(
        "For row b, head h and new token t, at p = starts[b] + t, with q, k and v from qkv[b * T + t][0, 1 or 2][h]:\n"
        "keys[b][h][p] = k, and values[b][h][p] = v\n"
        "y[b * T + t][h] = the sum over the keys j that p sees of\n"
        "  softmax_j(q . keys[b][h][j] / sqrt(D)) * values[b][h][j]"
    ),
    scalars=lambda shape: mask_scalars(shape, "S"),
    sizes=("B", "T", "S", "H", "D"),
    options={**MASK_OPTIONS, "data": SCORE_DATA, "ragged": choice(False, True)},
    valid=lambda shape: "T must be at most S" if shape["T"] > shape["S"] else None,
    arrays=[
        ArraySpec("y", "out", "B * T, H * D"),
        ArraySpec("keys", "inout", "B, H, S, D"),
        ArraySpec("values", "inout", "B, H, S, D"),
        QKV,
        ArraySpec(
            "starts",
            "in",
            "B",
            "int32",
            "how many tokens each row has in the cache already",
            typical=lambda shape: shape["S"] - shape["T"],
        ),
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: 4 * shape["T"] * shape["H"] * shape["D"] * keys_seen(shape),
    least_bytes=lambda shape, real: (
        real * shape["H"] * shape["D"] * (2 * keys_seen(shape) + 4 * shape["B"] * shape["T"])
    ),
    teaching_shape={"B": 1, "T": 1, "S": 128, "H": 2, "D": 64},
    awkward_shapes=[
        {"B": 1, "T": 1, "S": 1, "H": 1, "D": 64},
        {"B": 2, "T": 1, "S": 5, "H": 2, "D": 7},
        {"B": 3, "T": 3, "S": 33, "H": 2, "D": 16, "ragged": True, "data": "negative"},
        {"B": 2, "T": 1, "S": 600, "H": 1, "D": 64, "ragged": True, "data": "outliers"},
        {"B": 2, "T": 2, "S": 100, "H": 1, "D": 16, "ragged": True, "window": 40, "sinks": 4},
        {"B": 3, "T": 1, "S": 100, "H": 2, "D": 16, "ragged": True, "window": 40, "sinks": 4, "data": "negative"},
    ],
    large_shapes=[
        {"B": 2, "T": 1, "S": 20, "H": 25, "D": 64, "ragged": True},
        {"B": 260, "T": 1, "S": 20, "H": 1, "D": 64, "ragged": True},
        {"B": 2, "T": 1, "S": 1024, "H": 2, "D": 64, "data": "peaks"},
        {"B": 3, "T": 1, "S": 300, "H": 3, "D": 64, "ragged": True, "window": 37, "sinks": 4},
        {"B": 3, "T": 1, "S": 1024, "H": 2, "D": 64, "ragged": True, "window": 450, "sinks": 133},
        {"B": 2, "T": 5, "S": 514, "H": 2, "D": 64, "ragged": True},
        {"B": 1, "T": 40, "S": 60, "H": 1, "D": 32, "window": 9, "sinks": 2},
    ],
    real_shapes={
        "batch 1": {"B": 1, "T": 1, "S": 256, "H": 12, "D": 64},
        "batch 32": {"B": 32, "T": 1, "S": 256, "H": 12, "D": 64},
        "full context": {"B": 1, "T": 1, "S": 1024, "H": 12, "D": 64},
    },
    cold=True,
    variants=[
        Variant(
            name="naive",
            idea="A block takes a head: a thread scores one key, then a thread mixes one dimension.",
            parameters={"THREADS": (128, 64, 256)},
            launch=one_block_per_head,
        ),
        Variant(
            name="split",
            idea="Split the keys over blocks and lanes, each with its own softmax, and merge the parts.",
            parent="naive",
            parameters={"KEYS": (512, 128, 256), "THREADS": (256, 128, 512), "UNROLL": (4, 2, 8)},
            constraints=(one_of("D", 16, 32, 64),),
            alignment=16,
            launch=one_block_per_run_of_keys,
        ),
        Variant(
            name="staged",
            idea="Copy the old keys to shared memory before the query exists, and score them on tensor cores.",
            parent="split",
            parameters={"WARPS": (4, 2, 8), "KEYS": (16, 32), "STAGES": (4, 2, 3)},
            precisions=("float16",),
            min_arch=80,
            constraints=(one_of("D", 16, 32, 64), one_of("T", 1)),
            alignment=16,
            suits=with_room_to_overlap,
            launch=one_ring_per_warp,
        ),
    ],
    fastest=("staged", "split", "naive"),
)
