"""adamw: one step of the optimizer. The model never runs it; it is here as a kernel that bandwidth alone bounds."""

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import ArraySpec, Op, positive, random
from gpt2lab.ops.variant import Shape, Variant

LEARNING_RATE = 1e-2
BETA1, BETA2 = 0.9, 0.95
EPSILON = 1e-8
WEIGHT_DECAY = 0.1


def corrections(step: int) -> tuple[float, float]:
    """How far each running mean has come from its start at 0."""
    return 1 - BETA1**step, 1 - BETA2**step


def scalars(shape: Shape) -> dict[str, float]:
    names = "learning_rate", "beta1", "beta2", "correction1", "correction2", "epsilon", "weight_decay"
    return dict(
        zip(names, (LEARNING_RATE, BETA1, BETA2, *corrections(shape["step"]), EPSILON, WEIGHT_DECAY), strict=True)
    )


def reference(
    parameters: np.ndarray,
    first_moments: np.ndarray,
    second_moments: np.ndarray,
    gradients: np.ndarray,
    *,
    step: int,
    **_: object,
) -> None:
    correction1, correction2 = corrections(step)
    first_moments += (1 - BETA1) * (gradients - first_moments)
    second_moments += (1 - BETA2) * (gradients * gradients - second_moments)
    direction = first_moments / correction1 / (np.sqrt(second_moments / correction2) + EPSILON)
    parameters -= LEARNING_RATE * (direction + WEIGHT_DECAY * parameters)


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """A step is as large as a parameter, and some gradients as small as epsilon, so a check notices every term."""
    size = (shape["N"],)
    gradients, first_moments, roots = (random(generator, size, np.float32, 0.01) for _ in range(3))
    for array in gradients, first_moments, roots:
        array[4::5] *= 1e-6
    return {
        "parameters": random(generator, size, np.float32, 0.02),
        "first_moments": first_moments,
        "second_moments": roots * roots + first_moments * first_moments,
        "gradients": gradients,
    }


def one_thread_per_parameter(call: Call) -> None:
    _launch(call, call.N)


def one_thread_per_pack(call: Call) -> None:
    _launch(call, blocks_for(call.N, 4))


def _launch(call: Call, threads: int) -> None:
    arrays = call.parameters, call.first_moments, call.second_moments, call.gradients
    settings = scalars({"step": call.step}).values()
    call.launch("adamw", blocks_for(threads, call.THREADS), call.THREADS, *arrays, call.N, *settings)


ADAMW = Op(
    name="adamw",
    summary="Move N float32 parameters and their two moments one step on, in place.",
    formula=(
        "m += (1 - beta1) (g - m), and v += (1 - beta2) (g g - v), for the moments m and v and the gradient g\n"
        "parameter -= learning_rate (m / correction1 / (sqrt(v / correction2) + epsilon) + weight_decay parameter)"
    ),
    scalars=scalars,
    sizes=("N",),
    options={"step": positive(10)},
    arrays=[
        ArraySpec("parameters", "inout", "N", "float32"),
        ArraySpec("first_moments", "inout", "N", "float32"),
        ArraySpec("second_moments", "inout", "N", "float32"),
        ArraySpec("gradients", "in", "N", "float32"),
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: 16 * shape["N"],
    least_bytes=lambda shape, real: 28 * shape["N"],
    teaching_shape={"N": 8192},
    awkward_shapes=[{"N": 1}, {"N": 6, "step": 1}, {"N": 1024, "step": 1000}, {"N": 5003}],
    large_shapes=[{"N": 33_003}],  # past the range of a short, and still within reach of a kernel of one warp
    real_shapes={"beyond L2": {"N": 1 << 25}},
    variants=[
        Variant(
            name="naive",
            idea="A thread updates one parameter, as the formula is written.",
            parameters={"THREADS": (256, 128, 512, 1024)},
            precisions=("float32",),
            launch=one_thread_per_parameter,
        ),
        Variant(
            name="lerp",
            idea="Update each moment with two fused multiply-adds: fewer instructions, and the same bytes.",
            parent="naive",
            parameters={"THREADS": (256, 128, 512, 1024)},
            precisions=("float32",),
            launch=one_thread_per_parameter,
        ),
        Variant(
            name="vector",
            idea="A thread moves four parameters with each 128-bit load and store; the last one takes the tail.",
            parent="lerp",
            parameters={"THREADS": (256, 128, 512, 1024)},
            precisions=("float32",),
            alignment=16,
            launch=one_thread_per_pack,
        ),
    ],
    fastest=("vector", "lerp", "naive"),
)
