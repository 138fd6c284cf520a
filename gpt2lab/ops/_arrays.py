"""How an op declares its arrays, and the random values that checks and benchmarks put in them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.ops._formulas import evaluate
from gpt2lab.ops._precision import Precision
from gpt2lab.ops._variant import Shape

PEAK = 112  # a score whose exponential overflows float32


@dataclass(frozen=True)
class ArraySpec:
    """One of an op's arrays. It is contiguous, with its last index fastest."""

    name: str
    role: Literal["in", "out", "inout"]
    dimensions: str  # formulas of the op's sizes, such as "B * T, 3 * H * D"
    # "activations" or "weights", which follow the precision; a NumPy name; or a function of the shape that gives one
    dtype: str | Callable[[Shape], str] = "activations"
    holds: str = ""  # what the name and the dimensions do not say
    _: KW_ONLY
    only_if: str | None = None  # the option that asks for an optional output
    columns: str | None = None  # the size that counts a row's real columns, where the rest may be left with any value

    def shape_at(self, shape: Shape) -> tuple[int, ...]:
        return evaluate(self.dimensions, shape.get)

    def dtype_at(self, shape: Shape, precision: Precision) -> np.dtype:
        name = self.dtype if isinstance(self.dtype, str) else self.dtype(shape)
        return np.dtype({"activations": precision.activations, "weights": precision.weights}.get(name, name))


def peak_index(length: int) -> int:
    return 7 * length // 8


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An output before the kernel has run: NaN, or -1 for integers."""
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -1, dtype)


def random(
    generator: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, scale: float = 1, data: str = "normal"
) -> np.ndarray:
    values = generator.standard_normal(shape, np.float32)
    values *= scale
    if data == "outliers":
        values[..., ::37] *= 1000
    if data == "negative":
        values -= 200  # exp of this is zero in float32, so a softmax that forgets its maximum divides by zero
    return values.astype(dtype, copy=False)
