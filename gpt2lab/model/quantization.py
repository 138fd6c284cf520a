"""Rounds a checkpoint's matrices to 8 or 4 bits, so that the errors fall where the inputs are small.

A weight's error reaches the output multiplied by its input. GPT-2's inputs differ in size a hundredfold, most of all
the head's. So before a matrix that reads a LayerNorm is rounded, its columns are scaled up where the inputs are large,
and the LayerNorm's gain and bias are scaled down to match. docs/quantization.md has what each step gains.

It runs in NumPy whatever the device, so every device gets the same weights.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.ops import attention, layernorm
from gpt2lab.ops.gelu import exact_gelu, gelu
from gpt2lab.ops.quantized import GROUP, Packing

Tensors = Callable[[str], np.ndarray]  # by name. The head's matrix is "head.weight"

_HEAD_BITS = 8
_NORM_BEFORE = {"qkv": "norm1", "proj": None, "up": "norm2", "down": None}
_TRIAL_TOKENS = 256
_MOST_SCALE = 16  # of a column, up or down, so that the scaled inputs stay within a half's range
_CHUNK_ROWS = 256


def packing_of(config: Config, name: str, bits: int) -> Packing:
    """Of a matrix such as "3.qkv" or "head". The megakernel reads strips that are as long as the model is wide."""
    C, hidden = config.width, config.mlp_width
    if name.endswith("down"):
        return Packing(bits, hidden, hidden // C if hidden % C == C % GROUP == 0 else 1)
    return Packing(_HEAD_BITS if name == "head" else bits, C)


def quantized(config: Config, tensors: Tensors, bits: int, pool: Executor) -> Iterator[tuple[str, np.ndarray]]:
    """Each matrix as packed bytes, and the gains and biases of the LayerNorms that go with them."""

    def rounded(name: str, norm: str | None, sizes: np.ndarray | None) -> Iterator[tuple[str, np.ndarray]]:
        w, scales = tensors(f"{name}.weight"), np.ones(1, np.float32)
        if norm:
            gain, bias = (tensors(f"{norm}.{part}").astype(np.float32) for part in ("gain", "bias"))
            scales = column_scales(w, np.hypot(gain, bias) if sizes is None else sizes)
            yield from ((f"{norm}.gain", gain / scales), (f"{norm}.bias", bias / scales))
        importance = None if sizes is None else np.square(_relative(sizes / scales)) + 0.1
        yield f"{name}.weight", _packed(name, w, scales, packing_of(config, name, bits), importance, pool)

    measured = (
        input_sizes(config, tensors) if bits == 4 else {}
    )  # 8 bits are fine enough to guess the sizes from the LayerNorm
    for layer in range(config.layers):
        for part, norm in _NORM_BEFORE.items():
            yield from rounded(f"{layer}.{part}", norm and f"{layer}.{norm}", measured.get(f"{layer}.{part}"))
    yield from rounded("head", "final_norm", None)


def column_scales(w: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A group's largest weights are rounded best, and coarsen the others' step. The square root balances the two."""
    starts = range(0, len(w), _CHUNK_ROWS)
    squares = sum(np.square(w[first : first + _CHUNK_ROWS], dtype=np.float64).sum(axis=0) for first in starts)
    scales = _relative(np.sqrt(_relative(sizes) / _relative(np.sqrt(squares))))
    return scales.clip(1 / _MOST_SCALE, _MOST_SCALE).astype(np.float32)


def input_sizes(config: Config, tensors: Tensors) -> dict[str, np.ndarray]:
    """The root mean square of each input of each layer's matrices, in a pass over random tokens.

    Which inputs are large depends little on the text. This pass holds one matrix at a time in float32.
    """
    T, sizes = min(_TRIAL_TOKENS, config.context), {}

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        sizes[name] = np.sqrt(np.square(x[T > 1 :], dtype=np.float64).mean(axis=0))  # the first token's are no guide
        if not np.isfinite(sizes[name]).all():
            raise LabError(
                f"The inputs of {name} are not finite, even in float32. Look for huge values in the weights."
            )
        return x @ tensors(f"{name}.weight").astype(np.float32, copy=False).T + tensors(f"{name}.bias")

    def normed(name: str, x: np.ndarray) -> np.ndarray:
        y = np.empty(x.shape, np.float32)
        layernorm.reference(y, x, tensors(f"{name}.gain"), tensors(f"{name}.bias"), epsilon=config.epsilon)
        return y

    x = tensors("wte")[np.random.default_rng(0).integers(config.vocabulary, size=T)].astype(np.float64)
    x += tensors("wpe")[:T]
    mixed, activation = np.empty(x.shape, np.float32), exact_gelu if config.exact_gelu else gelu
    with np.errstate(over="ignore", invalid="ignore"):
        for layer in range(config.layers):
            qkv = linear(f"{layer}.qkv", normed(f"{layer}.norm1", x))
            attention.reference(mixed, qkv, B=1, T=T, H=config.heads, D=config.head_size, window=None, sinks=0)
            x += linear(f"{layer}.proj", mixed)
            x += linear(f"{layer}.down", activation(linear(f"{layer}.up", normed(f"{layer}.norm2", x))))
    return sizes


def _packed(
    name: str, w: np.ndarray, scales: np.ndarray, packing: Packing, importance: np.ndarray | None, pool: Executor
) -> np.ndarray:
    def pack_rows(first: int) -> np.ndarray:
        with np.errstate(over="raise"):
            rows = np.ascontiguousarray(w[first : first + _CHUNK_ROWS], np.float32) * scales
            rows.max().astype(np.float16), rows.min().astype(np.float16)  # kernels convert the weights to halves
            return packing.pack(rows, importance)

    try:
        return np.concatenate(list(pool.map(pack_rows, range(0, len(w), _CHUNK_ROWS))))
    except FloatingPointError:
        raise LabError(f"The matrix {name} has values too large to quantize. Leave out the setting weights.") from None


def _relative(values: np.ndarray) -> np.ndarray:
    """As multiples of their median, and none near zero."""
    return np.maximum(values / (np.median(values) or values.max() or 1), 0.01)
