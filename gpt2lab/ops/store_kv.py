"""store_kv: put a prompt's keys and values into the KV cache."""

import numpy as np

from gpt2lab.ops.attention import QKV, split_heads
from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import ArraySpec, Op
from gpt2lab.ops.variant import Variant


def reference(
    keys: np.ndarray, values: np.ndarray, qkv: np.ndarray, *, B: int, T: int, H: int, D: int, **_: object
) -> None:
    keys[:, :, :T], values[:, :, :T] = split_heads(qkv, B, T, H, D)[1:]


def one_thread_per_element(call: Call) -> None:
    grid = blocks_for(call.qkv.size // 3, call.THREADS)
    sizes = call.B, call.T, call.S, call.H, call.D
    call.launch("store_kv", grid, call.THREADS, call.keys, call.values, call.qkv, *sizes)


STORE_KV = Op(
    name="store_kv",
    summary="Copy the keys and values of T tokens to the start of a cache with room for S.",
    formula=("keys[b][h][t] = qkv[b * T + t][1][h], and values[b][h][t] = qkv[b * T + t][2][h], each of D numbers"),
    sizes=("B", "T", "S", "H", "D"),
    valid=lambda shape: "T must be at most S" if shape["T"] > shape["S"] else None,
    arrays=[
        ArraySpec("keys", "inout", "B, H, S, D", holds="positions from T on are left alone"),
        ArraySpec("values", "inout", "B, H, S, D", holds="positions from T on are left alone"),
        QKV,
    ],
    reference=reference,
    flops=lambda shape: 0,
    least_bytes=lambda shape, real: 4 * real * shape["B"] * shape["T"] * shape["H"] * shape["D"],
    teaching_shape={"B": 1, "T": 16, "S": 32, "H": 2, "D": 64},
    awkward_shapes=[{"B": 1, "T": 1, "S": 1, "H": 1, "D": 7}, {"B": 3, "T": 33, "S": 40, "H": 2, "D": 64}],
    large_shapes=[
        {"B": 2, "T": 3, "S": 5, "H": 25, "D": 64},
        {"B": 2, "T": 1024, "S": 1024, "H": 2, "D": 16},
        {"B": 2, "T": 3, "S": 1024, "H": 2, "D": 64},
        {"B": 260, "T": 2, "S": 3, "H": 1, "D": 16},
    ],
    real_shapes={"prompt": {"B": 32, "T": 128, "S": 384, "H": 12, "D": 64}},
    variants=[
        Variant(
            name="naive",
            idea="A thread copies one element of a key and one of its value.",
            parameters={"THREADS": (256, 128, 512)},
            launch=one_thread_per_element,
        ),
    ],
    fastest=("naive",),
)
