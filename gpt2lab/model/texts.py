"""The texts of one pass on the device, and the kernels that keep them apart from each other and from the padding.

Their lengths are read from memory, so a graph serves any texts that fit its layout.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpt2lab.model.packing import Layout
from gpt2lab.model.planner import Planner
from gpt2lab.model.routines import add_routine
from gpt2lab.ops import attention
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.softmax import clamped_mask
from gpt2lab.runtime.device import Array
from gpt2lab.runtime.program import Program

_ALIGNED_WORDS = 64  # 256 bytes, the alignment of an array of its own
_THREADS = 256
_WARPS, _QUERIES = 4, 64  # of a job in kernels/texts/packed_attention.cu


class Texts:
    """Token ids in a layout. Padding is token 0, and no real token depends on it."""

    def __init__(self, planner: Planner, layout: Layout) -> None:
        self.layout, self._planner, self._device = layout, planner, planner.device
        self._real = planner.precision.c_type
        # The lengths and the tokens are one array, so that one copy sends both.
        self._first_token = _ALIGNED_WORDS * blocks_for(layout.rows, _ALIGNED_WORDS)
        self._words = self._zeros(self._first_token + layout.size)
        self._lengths = self._words[: layout.rows]
        self.tokens = self._words[self._first_token :].reshape(layout.rows, layout.tokens)
        self.starts = self._zeros(layout.rows)
        if layout.kind == "packed":
            self._positions, self._jobs = self._zeros(layout.size), self._zeros(layout.size, 3)

    def write_rows(self, ids: np.ndarray) -> None:
        """Send one row of int32 ids, or several. Where they fill the layout, no kernel reads the lengths."""
        if self.layout.kind == "full" and ids.size == self.tokens.size:
            self._device.write(self.tokens, ids.reshape(self.tokens.shape))
        else:
            self.write(np.atleast_2d(ids))

    def write(self, texts: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Send the texts. Returns where each begins among the pass's tokens."""
        words = np.zeros(self._words.shape, np.int32)
        tokens, (_, T, kind) = words[self._first_token :], self.layout
        if kind == "packed":
            firsts = self._pack(texts, tokens)
        else:
            firsts = np.arange(0, len(texts) * T, T)
            if isinstance(texts, np.ndarray):
                words[: len(texts)] = texts.shape[1]
                tokens.reshape(-1, T)[: len(texts), : texts.shape[1]] = texts
            else:
                for row, text in enumerate(texts):
                    words[row], tokens[row * T : row * T + len(text)] = len(text), text
        self._device.write(self._words, words)
        return firsts

    def add_padding_guard(self, program: Program, qkv: Array) -> None:
        M, N = qkv.shape
        arguments = qkv, self._lengths, M, self.layout.tokens, N
        grid = blocks_for(32 * M, _THREADS)
        add_routine(program, "texts/clear_padding", _clear_padding, grid, _THREADS, *arguments, Real=self._real)

    def add_packed_embed(self, program: Program, x: Array, wte: Array, wpe: Array) -> None:
        arguments = x, self.tokens, self._positions, wte, wpe, x.shape[1]
        add_routine(program, "texts/packed_embed", _packed_embed, len(x), _THREADS, *arguments, Real=self._real)

    def add_packed_attention(self, program: Program, y: Array, qkv: Array) -> None:
        planner, M = self._planner, self.layout.size
        H, D = planner.config.heads, planner.config.head_size
        arguments = y, qkv, self._jobs, M, *clamped_mask(planner.window, planner.sinks, M)
        grid = H, blocks_for(2 * M, _QUERIES)  # short texts leave jobs half empty
        defines: dict[str, int | str] = {
            "Real": self._real,
            "HEAD_SIZE": D,
            "WARPS": _WARPS,
            "ROW_TILES": 1,
            "KEYS": _QUERIES,
        }
        on_host = partial(_packed_attention, H)
        add_routine(program, "texts/packed_attention", on_host, grid, (32, _WARPS), *arguments, **defines)

    def _pack(self, texts: Sequence[np.ndarray] | np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The padding gets no job of attention, and no other op mixes rows, so its rows may come to hold anything."""
        lengths = np.fromiter(map(len, texts), np.int32, len(texts))
        firsts, total = lengths.cumsum() - lengths, lengths.sum()
        np.concatenate(texts, out=tokens[:total])
        text_rows, positions = firsts.repeat(lengths), np.zeros(len(tokens), np.int32)
        positions[:total] = np.arange(total) - text_rows

        rows = np.flatnonzero(positions[:total] % _QUERIES == 0)
        rows = rows[np.argsort(-positions[rows])]  # late queries have the most keys, so they start first
        ends = np.minimum(positions[rows] + _QUERIES, lengths.repeat(lengths)[rows])
        jobs = np.zeros(self._jobs.shape, np.int32)
        jobs[: len(rows)] = np.column_stack([text_rows[rows], positions[rows], ends])
        self._device.write(self._positions, positions)
        self._device.write(self._jobs, jobs)
        return firsts

    def _zeros(self, *shape: int) -> Array:
        return self._device.upload(np.zeros(shape, np.int32))


def _clear_padding(qkv: np.ndarray, lengths: np.ndarray, M: int, T: int, N: int) -> None:
    qkv[(np.arange(T) >= lengths[:, None]).ravel()] = 0


def _packed_embed(
    x: np.ndarray, tokens: np.ndarray, positions: np.ndarray, wte: np.ndarray, wpe: np.ndarray, C: int
) -> None:
    x[...] = wte[tokens[0]] + wpe[positions]


def _packed_attention(
    H: int, y: np.ndarray, qkv: np.ndarray, jobs: np.ndarray, M: int, window: int, sinks: int
) -> None:
    """Ordinary attention, a text at a time. A text's last job has its length."""
    lengths = {first: end for first, _, end in sorted(jobs[jobs[:, 2] > 0].tolist())}
    mixed, wide = np.zeros(y.shape, np.float32), qkv.astype(np.float32, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        for first, T in lengths.items():
            text = slice(first, first + T)
            attention.reference(mixed[text], wide[text], B=1, T=T, H=H, D=y.shape[1] // H, window=window, sinks=sinks)
        y[...] = mixed
