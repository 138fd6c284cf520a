"""How far a kernel's output is from the reference's."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_ELEMENT_SLACK = 10  # one element may be off by this many tolerances of its own size plus its row's typical size
_CHUNK_ELEMENTS = 1 << 20


class WrongResultError(Exception):
    def __init__(self, message: str, error: float = math.nan) -> None:
        super().__init__(message)
        self.error = error


def relative_error(name: str, got: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    """The relative L2 error, if it and every single element are within bounds. Integers must be equal.

    Where the reference leaves a NaN, as in the unused end of a KV cache, the kernel must leave one too.
    """
    slack = _ELEMENT_SLACK * tolerance if got.dtype.kind == "f" else 0
    width = got.shape[-1]
    got_rows, expected_rows = got.reshape(-1, width), expected.reshape(-1, width)
    step = max(1, _CHUNK_ELEMENTS // width)

    def compare_rows(first: int) -> tuple[float, float, int, int]:
        """The squared error, the squared size, how many elements are out of bounds, and the first of them."""
        right = expected_rows[first : first + step].astype(np.float64, copy=False)
        given = got_rows[first : first + step]
        with np.errstate(all="ignore"):
            difference = np.abs(given - right)
            if (unused := np.isnan(right)).any():
                difference[unused & np.isnan(given)] = 0
                right = np.where(unused, 0, right)
            squares = np.square(right).sum(axis=1, keepdims=True)
            wrong = ~(difference <= slack * (np.abs(right) + np.sqrt(squares / width)))  # so that NaN is wrong
            return np.square(difference).sum(), squares.sum(), int(wrong.sum()), first * width + int(wrong.argmax())

    with ThreadPoolExecutor() as pool:  # GPT-2's logits are 200 million numbers
        parts = list(pool.map(compare_rows, range(0, len(got_rows), step)))
    error = math.sqrt(sum(part[0] for part in parts) / (sum(part[1] for part in parts) or 1))
    if wrong_count := sum(part[2] for part in parts):
        index = np.unravel_index(next(part[3] for part in parts if part[2]), got.shape)
        note = " (an output starts as NaN, so it may never have been written)" if np.isnan(got[index]) else ""
        should = "have been left alone" if np.isnan(expected[index]) else f"be {expected[index]:.6g}"
        raise WrongResultError(
            f"{name}[{', '.join(map(str, index))}] is {got[index]:.6g}{note}, and should {should}. "
            f"{wrong_count:,} of {got.size:,} elements are wrong.",
            error,
        )
    if not error <= tolerance:
        raise WrongResultError(f"the relative error of {name} is {error:.1e}, above {tolerance:.0e}.", error)
    return error
