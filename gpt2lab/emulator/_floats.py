"""Floating-point formats and rounding."""

from collections.abc import Callable

import numpy as np

from gpt2lab.emulator._lanes import side_by_side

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
