"""How a matrix is stored in 8 or 4 bits a weight. kernels/common/quantized.cuh reads the same bytes.

A weight is a whole number, its code, times the scale of its group of 32 adjacent weights:

    int8: scale * (code - 128)        int4: scale * code + offset

A row is one or more strips. A strip holds its codes, then each group's scale (and offset) as halves, and is padded to
a multiple of 16 bytes. So one copy brings a strip's weights and all that is needed to read them.
"""

from dataclasses import dataclass

import numpy as np

from gpt2lab.ops.call import blocks_for

GROUP = 32
BITS = {"int8": 8, "int4": 4}
_STRIP_ALIGNMENT = 16
_FITS = 2  # a third gains little
# The weights whose codes are the low and the high halves of a word's four bytes. In this order, one mask takes two
# neighbours to the two halves of a register.
_LOW_NIBBLES, _HIGH_NIBBLES = [0, 4, 1, 5], [2, 6, 3, 7]


@dataclass(frozen=True)
class Packing:
    """The layout of rows of K weights, each cut into equal strips."""

    bits: int
    K: int
    strips: int = 1

    @property
    def strip(self) -> int:
        """The weights in one."""
        return self.K // self.strips

    @property
    def row_bytes(self) -> int:
        return self.strips * self.strip_bytes

    @property
    def strip_bytes(self) -> int:
        return _STRIP_ALIGNMENT * blocks_for(self._used_bytes, _STRIP_ALIGNMENT)

    @property
    def defines(self) -> dict[str, int]:
        return {"BITS": self.bits, "DEPTH": self.K, "STRIPS": self.strips}

    def pack(self, w: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
        """Round each weight of (N, K) to the nearest code. The result is (N, row_bytes) bytes.

        With an `importance` for each column's squared error, int4 fits its scales and offsets to that.
        """
        groups, strips = self._in_groups(w), len(w) * self.strips
        if self.bits == 8:
            codes, halves = _round_to_int8(groups)
        else:
            codes, halves = _round_to_int4(groups, None if importance is None else self._in_groups(importance[None])[0])
        packed = np.zeros((strips, self.strip_bytes), np.uint8)
        packed[:, : self._code_bytes] = codes.reshape(strips, -1)
        packed[:, self._code_bytes : self._used_bytes] = halves.reshape(strips, -1).view(np.uint8)
        return packed.reshape(len(w), -1)

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """The rounded weights, (N, K) in float32."""
        strips = packed.reshape(-1, self.strip_bytes)
        codes, halves = strips[:, : self._code_bytes], strips[:, self._code_bytes : self._used_bytes]
        factors = halves.view(np.float16).astype(np.float32).reshape(len(strips) * self._groups, -1)
        if self.bits == 8:
            w = codes.astype(np.float32).reshape(-1, GROUP)
            w -= 128
            w *= factors
        else:
            words, w = codes.reshape(-1, 4), np.empty((len(factors), GROUP), np.float32)
            w.reshape(-1, 8)[:, _LOW_NIBBLES], w.reshape(-1, 8)[:, _HIGH_NIBBLES] = words & 15, words >> 4
            w *= factors[:, :1]
            w += factors[:, 1:]
        return w.reshape(len(strips), -1)[:, : self.strip].reshape(len(packed), self.K)

    def _in_groups(self, rows: np.ndarray) -> np.ndarray:
        """(rows, groups, GROUP). A last group that is short repeats its last weight."""
        strips = np.ascontiguousarray(rows, np.float32).reshape(-1, self.strip)
        if missing := -self.strip % GROUP:
            strips = np.pad(strips, [(0, 0), (0, missing)], "edge")
        return strips.reshape(len(rows), -1, GROUP)

    @property
    def _groups(self) -> int:
        return blocks_for(self.strip, GROUP)

    @property
    def _code_bytes(self) -> int:
        return self._groups * GROUP * self.bits // 8

    @property
    def _used_bytes(self) -> int:
        return self._code_bytes + self._groups * (2 if self.bits == 8 else 4)


def _round_to_int8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest weight of a group gets the code 1 or 255."""
    scales = _as_scale(np.abs(groups).max(axis=-1, keepdims=True) / 127)
    return (np.rint(groups / scales).clip(-127, 127) + 128).astype(np.uint8), scales.astype(np.float16)


def _round_to_int4(groups: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The codes span a group's range. A fit then takes the line through codes and weights of least squared error."""
    offsets = groups.min(axis=-1, keepdims=True)
    scales = _as_scale((groups.max(axis=-1, keepdims=True) - offsets) / 15)

    def nearest() -> np.ndarray:
        return np.rint((groups - offsets) / scales).clip(0, 15)

    if importance is not None:
        shares = importance / importance.sum(axis=-1, keepdims=True)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.einsum("ngk,gk->ng", values, shares)[..., None]

        centred = groups - (centres := mean(groups))
        for _ in range(_FITS):
            codes = nearest()
            codes -= (middles := mean(codes))
            scales = _as_scale(mean(codes * centred) / np.maximum(mean(codes * codes), 1e-6))
            offsets = centres - scales * middles
    offsets = offsets.astype(np.float16).astype(np.float32)
    words = nearest().astype(np.uint8).reshape(-1, 8)
    return words[:, _LOW_NIBBLES] | words[:, _HIGH_NIBBLES] << 4, np.dstack([scales, offsets]).astype(np.float16)


def _as_scale(values: np.ndarray) -> np.ndarray:
    """The nearest half above zero, as a float32."""
    return np.maximum(values.astype(np.float16), np.finfo(np.float16).smallest_subnormal).astype(np.float32)
