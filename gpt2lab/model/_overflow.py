"""Activations that overflow: the error, and the guards for the two places where one could go unseen.

An infinite half spreads through the next product and LayerNorm to every logit of its token, so the logits are where
the lab looks. docs/limits.md has the whole method.
"""

from functools import partial
from typing import Any

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab._files import KERNELS
from gpt2lab.model._checkpoint import Checkpoint
from gpt2lab.ops._call import blocks_for
from gpt2lab.runtime._compiler import compile_kernel
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._launch import Extent, checked_launch
from gpt2lab.runtime._program import Program

_THREADS = 256
_SAFE_KEY = 60_000  # the largest half, less room for the rounding of the weights and of LayerNorm's output


def overflow_error(precision: str) -> LabError:
    if precision == "float16":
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
    if program.device.runs_kernels:
        _add_guard(program, "keys", blocks_for(M * C, _THREADS), qkv, M, C)
    else:
        keys = qkv[:, C : 2 * C]
        program.add("keys: guard/numpy", lambda: np.copyto(keys, np.nan, where=np.isinf(keys)))


def guard_logits(program: Program, logits: Array, limits: Array, positions: Array, V: int) -> None:
    """Lower a row's limit to its position if its logits are not finite, and make them finite for the sampler."""
    if program.device.runs_kernels:
        grid = len(logits), blocks_for(V, _THREADS)
        _add_guard(program, "logits", grid, logits, limits, positions, V, logits.shape[1])
    else:
        program.add("logits: guard/numpy", partial(_guard_logits_on_host, logits[:, :V], limits, positions))


def _guard_logits_on_host(logits: np.ndarray, limits: np.ndarray, positions: np.ndarray) -> None:
    overflowed = ~np.isfinite(logits).all(axis=1)
    logits[overflowed] = 0
    np.minimum(limits, positions, out=limits, where=overflowed)


def _add_guard(program: Program, name: str, grid: Extent, *arguments: Any) -> None:
    device, file = program.device, f"guards/{name}.cu"
    source = (KERNELS / file).read_text(encoding="utf-8")
    kernel = compile_kernel(source, f"guard_{name}", device.architecture, file, {})
    program.add_launch(f"{name}: guard/{name}", checked_launch(device, kernel, grid, _THREADS, arguments, 0))
