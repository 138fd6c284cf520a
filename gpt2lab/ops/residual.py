"""residual: add a branch's output to the residual stream."""

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import DATA, ArraySpec, Op, random
from gpt2lab.ops.variant import Shape, Variant


def reference(x: np.ndarray, branch: np.ndarray, **_: object) -> None:
    x += branch


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    return {"x": random(generator, (shape["N"],), np.float32, data=shape["data"])}


def one_thread_per_element(call: Call) -> None:
    call.launch("residual", blocks_for(call.N, call.THREADS), call.THREADS, call.x, call.branch, call.N)


def one_thread_per_pack(call: Call) -> None:
    call.launch("residual", blocks_for(call.N, 4 * call.THREADS), call.THREADS, call.x, call.branch, call.N)


RESIDUAL = Op(
    name="residual",
    summary="Add N elements to the float32 residual stream, in place.",
    formula=("x[i] += branch[i]"),
    sizes=("N",),
    options={"data": DATA},
    arrays=[
        ArraySpec("x", "inout", "N", "float32"),
        ArraySpec("branch", "in", "N"),
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: shape["N"],
    least_bytes=lambda shape, real: (8 + real) * shape["N"],
    teaching_shape={"N": 8192},
    awkward_shapes=[{"N": 1}, {"N": 768}, {"N": 5003}, {"N": 1000, "data": "outliers"}],
    large_shapes=[{"N": 300_003}],
    real_shapes={"prefill": {"N": 4096 * 768}, "beyond L2": {"N": 49152 * 768}},
    variants=[
        Variant(
            name="naive",
            idea="A thread adds one element.",
            parameters={"THREADS": (256, 128, 512, 1024)},
            launch=one_thread_per_element,
        ),
        Variant(
            name="vector",
            idea="A thread adds four adjacent elements, and moves the stream 128 bits at a time.",
            parent="naive",
            parameters={"THREADS": (256, 128, 512, 1024)},
            alignment=16,
            launch=one_thread_per_pack,
        ),
    ],
    fastest=("vector", "naive"),
)
