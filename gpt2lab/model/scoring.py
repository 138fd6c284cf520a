"""Perplexity, window by window."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.model.batches import in_parts
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.planner import Planner
from gpt2lab.model.prefill import Prefill
from gpt2lab.model.weights import Weights
from gpt2lab.ops.op import is_whole

_GPU_WINDOWS = 4  # scored together: enough rows to fill a GPU, and under 1 GB of logits


class _Window(NamedTuple):
    start: int
    end: int
    first_scored: int  # the tokens before this one are context alone


def perplexity(weights: Weights, planner: Planner, ids: np.ndarray, stride: int | None) -> float:
    from tqdm import tqdm

    config, device = weights.checkpoint.config, weights.device
    stride = config.context if stride is None else stride
    if not is_whole(stride, 1) or stride > config.context:
        raise LabError(f"stride must be a whole number from 1 to the context, {config.context}, not {stride!r}.")
    if min(len(ids), config.context) < 2:
        raise LabError(f"Perplexity needs at least 2 tokens, one to predict from. The text has {len(ids)}.")

    total, count = 0.0, 0
    prefill = None

    def score(windows: list[_Window], part: slice) -> None:
        nonlocal total, count, prefill
        batch = np.stack([ids[window.start : window.end] for window in windows[part]])
        if prefill is None or prefill.shape != batch.shape:
            prefill = None  # frees the old activations before the new are allocated
            prefill = Prefill(weights, planner, batch.shape)
        for window, losses in zip(windows[part], prefill.losses(batch), strict=True):
            scored = losses[window.first_scored - window.start - 1 : -1]
            if not np.isfinite(scored).all():
                raise overflow_error(planner.precision)
            total, count = total + scored.sum(dtype=np.float64), count + len(scored)

    together = most = _GPU_WINDOWS if device.name == "cuda" else 1
    with tqdm(total=len(ids), unit=" tokens", delay=3, leave=False, disable=None) as bar:  # only on a terminal
        for windows in _batches(_windows(len(ids), config.context, stride), together):
            most = in_parts(len(windows), most, partial(score, windows))
            bar.update(windows[-1].end - bar.n)
    return math.inf if total / count > 700 else math.exp(total / count)


def _windows(length: int, context: int, stride: int) -> Iterator[_Window]:
    """Each token is scored once, by the first window that can. No window can score its own first token."""
    done = 0
    for start in range(0, length - 1, stride):
        end = min(start + context, length)
        yield _Window(start, end, max(done, start + 1))
        if (done := end) == length:
            return


def _batches(windows: Iterator[_Window], size: int) -> Iterator[list[_Window]]:
    """Up to `size` windows of one length."""
    for _, group in itertools.groupby(windows, lambda window: window.end - window.start):
        while batch := list(itertools.islice(group, size)):
            yield batch
