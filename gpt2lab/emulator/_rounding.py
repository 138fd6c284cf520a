"""Results that NumPy cannot round as a GPU does: towards zero, down or up, and a double's fused multiply-add."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

_SPLITTER = 2.0**27 + 1
_ON_FRACTIONS: dict[str, Callable[..., Fraction]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
}


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """As a double. A product of floats is exact in one, and a product of doubles in two."""
    if a.itemsize < 8:
        return np.multiply(a, b, dtype=np.float64) + c
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _sum_and_error(product, c)
    rest = _to_odd(*_sum_and_error(error, product_error))
    total = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, total)  # the product only seems to overflow
    return np.where(np.abs(rest) > 0, total + rest, total)  # past a double's range, the rest is NaN


def directed(name: str, nearest: Callable[..., np.ndarray], mode: str) -> Callable[..., np.ndarray]:
    """The instruction `name` in mode rz, rm or rp. `nearest` computes it with NumPy's own rounding."""

    def function(*operands: np.ndarray) -> np.ndarray:
        dtype = operands[0].dtype
        if dtype == np.float64:
            result = nearest(*operands)
            error = np.vectorize(lambda *numbers: _sign_of_error(name, *numbers), otypes=[float])(result, *operands)
        else:
            wide = _as_double(name, nearest, [each.astype(np.float64) for each in operands])
            result = wide.astype(dtype)
            error = np.where(np.isfinite(wide), wide - result, 0)
        wrong_way = {"rz": np.sign(error) * np.sign(result) < 0, "rm": error < 0, "rp": error > 0}[mode]
        result = np.where(wrong_way, np.nextafter(result, np.copysign(np.inf, error).astype(dtype)), result)
        if mode == "rm" and name in ("add", "sub", "fma", "mad"):  # x - x is -0 when rounding down
            terms = [-each if name in ("add", "sub") or index != 1 else each for index, each in enumerate(operands)]
            result = np.where((result == 0) & (error == 0), -nearest(*terms).astype(dtype), result)
        return result

    return function


def _as_double(name: str, nearest: Callable[..., np.ndarray], operands: list[np.ndarray]) -> np.ndarray:
    """An operation on floats as a double that is a float only if the exact result is. Only a sum needs help in that."""
    if name in ("add", "sub"):
        return _to_odd(*_sum_and_error(operands[0], operands[1] if name == "add" else -operands[1]))
    if name in ("fma", "mad"):
        return _to_odd(*_sum_and_error(operands[0] * operands[1], operands[2]))
    return nearest(*operands)


def _sign_of_error(name: str, result: float, *operands: float) -> int:
    """Of the exact value less the result. Kernels seldom round doubles this way, so fractions will do."""
    if math.isnan(result) or not all(map(math.isfinite, operands)) or (name in ("div", "rcp") and operands[-1] == 0):
        return 0
    if math.isinf(result):
        return -1 if result > 0 else 1
    exact, rounded = list(map(Fraction, operands)), Fraction(result)
    error = exact[0] - rounded**2 if name == "sqrt" else _ON_FRACTIONS[name](*exact) - rounded
    return (error > 0) - (error < 0)


def _split(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Into two doubles of at most 26 bits each, whose products are exact."""
    scaled = _SPLITTER * value
    high = scaled - (scaled - value)
    return high, value - high


def _sum_and_error(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


def _to_odd(value: np.ndarray, error: np.ndarray) -> np.ndarray:
    """An inexact value with its last bit set, so that rounding it once more gives what rounding the exact one would."""
    is_inexact_and_even = (np.abs(error) > 0) & (value.view(np.uint64) & 1 == 0)
    if not is_inexact_and_even.any():
        return value
    return np.where(is_inexact_and_even, np.nextafter(value, np.copysign(np.inf, error)), value)
