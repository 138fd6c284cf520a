"""layernorm: normalize each row of the residual stream."""

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import ArraySpec, Op, Option, choice, random
from gpt2lab.ops.variant import Constraint, Shape, Variant, multiple_of

EPSILON = Option(1e-5, "above 0", lambda value: isinstance(value, float) and value > 0)

# A mean of this many deviations costs a variance taken as E[x^2] - E[x]^2 more digits than the precision can spare,
# and one taken around the mean fewer.
_OFFSETS = {"float32": 30, "float16": 1000}


def reference(y: np.ndarray, x: np.ndarray, gain: np.ndarray, bias: np.ndarray, *, epsilon: float, **_: object) -> None:
    centred = x - x.mean(axis=1, keepdims=True)
    variance = np.mean(centred * centred, axis=1, keepdims=True)
    y[...] = centred / np.sqrt(variance + epsilon) * gain + bias


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    M, C = shape["M"], shape["C"]
    x = random(generator, (M, C), np.float32, 20 if shape["data"] == "negative" else 1, shape["data"])
    if shape["data"] == "offset":
        x += _OFFSETS[real.name]
    if shape["data"] == "diagonal":  # each column dominates one row, so a sum that skips any column is noticed
        np.fill_diagonal(x, 1000)
    return {"x": x}


def one_thread_per_row(call: Call) -> None:
    grid = blocks_for(call.M, call.THREADS)
    call.launch("layernorm", grid, call.THREADS, call.y, call.x, call.gain, call.bias, call.M, call.C, call.epsilon)


def one_block_per_row(call: Call) -> None:
    call.launch("layernorm", call.M, call.THREADS, call.y, call.x, call.gain, call.bias, call.C, call.epsilon)


def one_warp_per_row(call: Call) -> None:
    grid, block = blocks_for(call.M, call.WARPS), (32, call.WARPS)
    arrays = call.y, call.x, call.gain, call.bias
    call.launch("layernorm", grid, block, *arrays, call.M, call.epsilon, defines={"WIDTH": call.C})


def with_constant_memory(call: Call) -> None:
    call.launch(
        "layernorm",
        blocks_for(call.M, call.WARPS),
        (32, call.WARPS),
        *(call.y, call.x, call.M, call.epsilon),
        defines={"WIDTH": call.C},
        constants={"gain": call.gain, "bias": call.bias},
    )


LAYERNORM = Op(
    name="layernorm",
    summary="Give each of M rows of C floats a mean of 0 and a variance of 1, then a gain and a bias.",
    formula=(
        "y[m][c] = (x[m][c] - mean) / sqrt(variance + epsilon) * gain[c] + bias[c]\n"
        "The mean and the variance are of row m, and both divide by C."
    ),
    scalars=lambda shape: {"epsilon": float(shape["epsilon"])},
    sizes=("M", "C"),
    options={
        "epsilon": EPSILON,
        "data": choice("normal", "outliers", "negative", "offset", "diagonal"),
    },
    arrays=[
        ArraySpec("y", "out", "M, C"),
        ArraySpec("x", "in", "M, C", "float32"),
        ArraySpec("gain", "in", "C", "float32"),
        ArraySpec("bias", "in", "C", "float32"),
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: 8 * shape["M"] * shape["C"],
    least_bytes=lambda shape, real: shape["C"] * (shape["M"] * (4 + real) + 8),
    teaching_shape={"M": 32, "C": 256},
    awkward_shapes=[
        {"M": 1, "C": 7},
        {"M": 33, "C": 100, "epsilon": 0.1},
        {"M": 129, "C": 100, "data": "negative"},
        {"M": 33, "C": 100, "data": "offset"},
        {"M": 3, "C": 768, "data": "outliers"},
    ],
    large_shapes=[
        {"M": 4100, "C": 8},
        {"M": 2, "C": 1024},
        {"M": 2, "C": 1280},
        {"M": 5, "C": 1600},
        {"M": 520, "C": 520, "data": "diagonal"},
    ],
    real_shapes={"prefill": {"M": 4096, "C": 768}, "decode": {"M": 1, "C": 768}, "beyond L2": {"M": 65536, "C": 768}},
    variants=[
        Variant(
            name="naive",
            idea="A thread walks one row three times: for the mean, the variance and the output.",
            parameters={"THREADS": (128, 32, 64, 256)},
            launch=one_thread_per_row,
        ),
        Variant(
            name="block",
            idea="A block shares one row, reads it coalesced, and sums it with a tree in shared memory.",
            parent="naive",
            parameters={"THREADS": (128, 32, 64, 256, 512, 1024)},
            launch=one_block_per_row,
        ),
        Variant(
            name="warp",
            idea="A warp keeps its row in registers, loads it 128 bits at a time, and sums with shuffles.",
            parent="block",
            parameters={"WARPS": (4, 1, 2, 8)},
            constraints=(multiple_of("C", 4),),
            alignment=16,
            launch=one_warp_per_row,
        ),
        Variant(
            name="constant",
            idea="Read the gain and bias from constant memory, whose cache serves a warp one address at a time.",
            parent="warp",
            parameters={"WARPS": (4, 1, 2, 8)},
            constraints=(
                multiple_of("C", 4),
                Constraint("C to be at most 8192, to fit in constant memory", lambda shape: shape["C"] <= 8192),
            ),
            alignment=16,
            launch=with_constant_memory,
        ),
    ],
    fastest=("warp", "block", "naive"),
)
