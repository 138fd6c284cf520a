"""Random arrays for checks and benchmarks."""

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.ops._op import choice

# GPT-2 has both: a few activations in the thousands, and rows of logits that are all near -90.
DATA = choice("normal", "outliers", "negative")
# For rows of scores. With "peaks" some rows are normal, and in others one score far along the row is so much the
# largest that its exponential overflows, unless that very score is subtracted first. So one long shape tests both.
SCORE_DATA = choice("normal", "outliers", "negative", "peaks")
PEAK = 112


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
