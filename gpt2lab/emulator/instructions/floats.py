"""Floating-point formats, and rounding as a GPU does it."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from gpt2lab.emulator.lanes import side_by_side

NARROW = ("f16", "bf16", "f16x2", "bf16x2")
with np.errstate(invalid="ignore"):
    _HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(bits: np.ndarray, kind: str) -> np.ndarray:
    """The float32 values of f16, bf16 or tf32 bits."""
    if kind == "tf32":
        return (bits & 0xFFFFE000).view(np.float32)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _HALVES.take(bits, mode="wrap")  # faster than NumPy's own conversion


def narrow(value: np.ndarray, kind: str, mode: str | None = None) -> np.ndarray:
    """The bits of a value rounded to f16, bf16 or tf32."""
    if kind == "f16":
        return rounded(value, np.dtype(np.float16), mode).view(np.uint16)
    dropped = 16 if kind == "bf16" else 13
    bits = rounded(value, np.dtype(np.float32), mode).view(np.uint32)
    whole = np.uint32((1 << dropped) - 1)
    away: np.ndarray | np.integer
    if mode in ("rz", "rm", "rp"):
        away = whole * ((value < 0) & (mode == "rm") | (value > 0) & (mode == "rp"))
    else:  # a tie goes away from zero in mode rna, and otherwise to the even neighbour
        away = whole // 2 + (1 if mode == "rna" else bits >> dropped & 1)
    kept = np.asarray(np.where(np.isnan(value), 0x7FFFFFFF, bits + away) & ~whole)
    return (kept >> 16).astype(np.uint16) if kind == "bf16" else kept


def rounded(exact: np.ndarray, dtype: np.dtype, mode: str | None) -> np.ndarray:
    """Round to a narrower type: towards zero (rz), down (rm), up (rp), or otherwise to the nearest."""
    nearest = exact.astype(dtype, copy=False)
    if mode == "rz":
        overshot, towards = np.abs(nearest) > np.abs(exact), 0.0
    elif mode == "rm":
        overshot, towards = nearest > exact, -np.inf
    elif mode == "rp":
        overshot, towards = nearest < exact, np.inf
    else:
        return nearest
    return np.where(overshot, np.nextafter(nearest, dtype.type(towards)), nearest)


def flushed(value: np.ndarray, kind: str) -> np.ndarray:
    """With a zero of the same sign in place of each subnormal number. A narrow kind comes and goes as its bits."""
    if kind not in NARROW:
        return value * (np.abs(value) >= np.finfo(value.dtype).tiny)
    bits, exponent = halves(value), 0x7F80 if kind.startswith("bf16") else 0x7C00
    return np.ascontiguousarray(np.where(bits & exponent, bits, bits & 0x8000)).view(value.dtype)[..., 0]


def saturated(value: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(value, 0), 1)


def halves(word: np.ndarray) -> np.ndarray:
    """The two 16-bit halves of each word, along a new last axis."""
    return word[..., None].view(np.uint16)


def packed(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return side_by_side([low, high]).view(np.uint32)[..., 0]


def on_narrow(function: Callable[..., np.ndarray], kind: str) -> Callable[..., np.ndarray]:
    """Make a function of floats work on the bits of f16 or bf16 values, or of pairs of them."""
    single = kind.removesuffix("x2")

    def on_singles(*operands: np.ndarray) -> np.ndarray:
        return narrow(function(*(widen(bits, single) for bits in operands)), single)

    def on_pairs(*operands: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(on_singles(*map(halves, operands))).view(np.uint32)[..., 0]

    return on_singles if kind == single else on_pairs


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
