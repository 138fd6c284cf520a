"""gelu: the MLP's nonlinearity."""

import math
from functools import cache

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import DATA, ArraySpec, Op, choice, random
from gpt2lab.ops.variant import Shape, Variant
from gpt2lab.runtime.compiler import Defines

# The two forms are never more than 0.0005 apart. Only around this input is that many times a half's rounding error.
TELLING_INPUT = -3

_FAR = 37.0  # the normal distribution has less than 1e-299 beyond it
_PIECE = 1 << 15  # elements, few enough to stay in the CPU's cache through all the passes of a polynomial


def gelu(x: np.ndarray) -> np.ndarray:
    """The tanh form, which GPT-2 was trained with."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def exact_gelu(x: np.ndarray) -> np.ndarray:
    """x Phi(x), where Phi is the standard normal distribution function."""
    flat = x.reshape(-1)
    y = np.maximum(flat, 0)
    for first in range(0, len(flat), _PIECE):
        distance = np.abs(flat[first : first + _PIECE])
        y[first : first + _PIECE] -= distance * _normal_tail(distance)
    return y.reshape(x.shape)


def _normal_tail(distance: np.ndarray) -> np.ndarray:
    """Phi(-distance). NumPy has no erf, and `math` has it for one number at a time."""
    t = 4 / (4 + np.minimum(distance, _FAR)) - 0.5
    total = np.zeros_like(t)
    for coefficient in _tail_polynomial(22 if t.dtype == np.float64 else 9):
        total *= t
        total += coefficient
    return total * np.exp(-0.5 * distance * distance)


@cache
def _tail_polynomial(degree: int) -> list[float]:
    """Phi(-d) exp(d^2 / 2) is a smooth function of t = 4 / (4 + d) - 1/2. These are its coefficients, highest first."""

    def scaled_tail(t: np.ndarray) -> np.ndarray:
        return np.array([0.5 * math.erfc(z) * math.exp(z * z) for z in (4 / (t + 0.5) - 4) / math.sqrt(2)])

    series = np.polynomial.Chebyshev.interpolate(scaled_tail, degree, domain=[4 / (4 + _FAR) - 0.5, 0.5])
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def gelu_defines(exact: bool) -> Defines:
    return {"EXACT_GELU": 1} if exact else {}


def reference(y: np.ndarray, x: np.ndarray, *, exact: bool, **_: object) -> None:
    y[...] = exact_gelu(x) if exact else gelu(x)


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    telling = shape["exact"] and real == np.float16
    x = random(generator, (shape["N"],), real, 0.5 if telling else 2, shape["data"])
    if telling:
        x += TELLING_INPUT
    return {"x": x}


def one_thread_per_element(call: Call) -> None:
    call.launch("gelu", blocks_for(call.N, call.THREADS), call.THREADS, call.y, call.x, call.N)


def packs_per_thread(call: Call) -> None:
    per_block = call.THREADS * call.PACKS * 16 // call.x.itemsize
    call.launch("gelu", blocks_for(call.N, per_block), call.THREADS, call.y, call.x, call.N)


GELU = Op(
    name="gelu",
    summary="Apply GELU to N elements: its tanh form, or with `exact` the exact one.",
    formula=("y[i] = 0.5 x[i] (1 + tanh(sqrt(2 / pi) (x[i] + 0.044715 x[i]^3)))"),
    sizes=("N",),
    options={"exact": choice(False, True), "data": DATA},
    arrays=[
        ArraySpec("y", "out", "N"),
        ArraySpec("x", "in", "N"),
    ],
    reference=reference,
    inputs=inputs,
    defines=lambda shape: gelu_defines(shape["exact"]),
    flops=lambda shape: 8 * shape["N"],
    least_bytes=lambda shape, real: 2 * real * shape["N"],
    teaching_shape={"N": 8192},
    awkward_shapes=[{"N": 7}, {"N": 3072}, {"N": 5003}, {"N": 1000, "data": "outliers"}],
    large_shapes=[{"N": 41 * 6400}],
    real_shapes={"prefill": {"N": 4096 * 3072}, "beyond L2": {"N": 20480 * 3072}},
    variants=[
        Variant(
            name="naive",
            idea="A thread loads, computes and stores one element.",
            parameters={"THREADS": (256, 128, 512, 1024)},
            launch=one_thread_per_element,
        ),
        Variant(
            name="vector",
            idea="A thread starts a few 128-bit loads at once, and computes GELU on the special function units.",
            parent="naive",
            parameters={"THREADS": (256, 128, 512, 1024), "PACKS": (2, 1, 4)},
            alignment=16,
            launch=packs_per_thread,
        ),
    ],
    fastest=("vector", "naive"),
)
