"""Guards against silently wrong results: activations that overflow, and a user's kernel with the wrong GELU.

An infinite half spreads through the next product and LayerNorm to every logit of its token, so the logits are where
the lab looks. Two places need a guard kernel besides. docs/limits.md has the whole method.
"""

from functools import lru_cache

import numpy as np

from gpt2lab.checkpoints.checkpoint import Checkpoint
from gpt2lab.errors import LabError
from gpt2lab.model.routines import add_routine
from gpt2lab.ops.call import add_op, blocks_for
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import Precision, Variant
from gpt2lab.runtime.device import Array, Device
from gpt2lab.runtime.program import Program

_THREADS = 256
_SAFE_KEY = 60_000  # the largest half, less room for the rounding of the weights and of LayerNorm's output


def overflow_error(precision: Precision) -> LabError:
    if precision.activations == np.float16:
        return LabError(
            "The model's logits are not finite: its activations overflow float16, whose largest value is 65,504. "
            'Use precision="float32", or --use precision=float32 on the command line.'
        )
    return LabError(
        "The model's logits are not finite, even in float32. Look for NaN or huge values in its weights, as a training "
        "run that diverged leaves them, and check any kernel of your own."
    )


def keys_could_overflow(checkpoint: Checkpoint, layer: int) -> bool:
    """Whether any input could give the layer a key too large for a half. A normalized row is at most sqrt(C) long."""
    C = checkpoint.config.width
    gain, shift = (checkpoint.tensors[f"{layer}.norm1.{name}"].astype(np.float32) for name in ("gain", "bias"))
    w, bias = (checkpoint.tensors[f"{layer}.qkv.{name}"][C : 2 * C].astype(np.float32) for name in ("weight", "bias"))
    with np.errstate(over="ignore", invalid="ignore"):
        largest = np.sqrt(C * (np.square(w) @ np.square(gain))) + np.abs(w @ shift + bias)
    return not largest.max() < _SAFE_KEY


def guard_keys(program: Program, qkv: Array) -> None:
    """Make infinite keys NaN. Their scores could be minus infinity, which attention would take for a mask."""
    M, C = len(qkv), qkv.shape[1] // 3
    add_routine(program, "guards/guard_keys", _guard_keys_on_host, blocks_for(M * C, _THREADS), _THREADS, qkv, M, C)


def _guard_keys_on_host(qkv: np.ndarray, M: int, C: int) -> None:
    keys = qkv[:, C : 2 * C]
    keys[np.isinf(keys)] = np.nan


def guard_logits(program: Program, logits: Array, limits: Array, positions: Array, V: int) -> None:
    """Lower a row's limit to its position if its logits are not finite, and make them finite for the sampler."""
    grid, arguments = (len(logits), blocks_for(V, _THREADS)), (logits, limits, positions, V, logits.shape[1])
    add_routine(program, "guards/guard_logits", _guard_logits_on_host, grid, _THREADS, *arguments)


def _guard_logits_on_host(logits: np.ndarray, limits: np.ndarray, positions: np.ndarray, V: int, P: int) -> None:
    overflowed = ~np.isfinite(logits[:, :V]).all(axis=1)
    logits[overflowed] = 0
    np.minimum(limits, positions, out=limits, where=overflowed)


def is_own(variant: Variant) -> bool:
    """Whether its code is none of its op's shipped kernels."""
    return all(variant.source != shipped.source for shipped in OPS[variant.op].variants)


def require_exact_gelu(variant: Variant | None, device: Device, precision: Precision, N: int, K: int) -> None:
    """Raise unless a gelu kernel, or a product's epilogue, computes the exact GELU. The shipped ones do."""
    if variant and is_own(variant) and device.has_values:
        _try_exact_gelu(variant, device, precision, N, K)


@lru_cache(maxsize=32)
def _try_exact_gelu(variant: Variant, device: Device, precision: Precision, N: int, K: int) -> None:
    """Run it on a few rows of the MLP's shape."""
    op, fused = OPS[variant.op], variant.op != "gelu"
    rows = max(1, 1024 // N)
    sizes = {"M": rows, "N": N, "K": K} if fused else {"N": rows * N}
    shape = op.shape({**sizes, "epilogue": "exact_gelu"} if fused else {**sizes, "exact": True})
    given = op.arguments(op.shape(sizes), precision.activations, np.random.default_rng(0))  # of both signs

    program, arrays = Program(device), {name: device.upload(array) for name, array in given.items()}
    add_op(program, op, variant, precision.name, arrays, shape)
    program.run()
    expected = {name: array.astype(np.float64) for name, array in given.items()}
    op.reference(**expected, **shape)
    if not np.allclose(device.download(arrays["y"]), expected["y"], rtol=5e-3, atol=1.5e-4):  # tanh is off by 4.7e-4
        raise LabError(
            f"This model has the exact GELU, and {op.name}/{variant.name} does not compute it. Under `#if EXACT_GELU`, "
            f"compute 0.5 x (1 + erf(x / sqrt(2))), as fast_gelu in common/gelu.cuh does, "
            f"or {'use fuse=False' if fused else 'choose another variant'}."
        )
