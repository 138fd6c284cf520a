"""Perplexity, window by window."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.model.inputs import Passage
from gpt2lab.model.scoring import score
from gpt2lab.model.workspace import Workspace
from gpt2lab.ops.op import is_whole

_GPU_TOKENS = 2**15  # scored between two moves of the progress bar. Elsewhere it is one window


def perplexity(workspace: Workspace, ids: np.ndarray, stride: int | None) -> float:
    from tqdm import tqdm

    context = workspace.config.context
    stride = context if stride is None else stride
    if not is_whole(stride, 1) or stride > context:
        raise LabError(f"stride must be a whole number from 1 to the context, {context}, not {stride!r}.")
    if min(len(ids), context) < 2:
        short = f"The text has {len(ids)}" if len(ids) < 2 else "The model's context holds 1"
        raise LabError(f"Perplexity needs at least 2 tokens, one to predict from. {short}.")

    total, count, windows = 0.0, 0, _windows(ids, context, stride)
    together = max(1, _GPU_TOKENS // context) if workspace.device.has_graphs else 1
    with tqdm(total=len(ids), unit=" tokens", delay=3, leave=False, disable=None) as bar:  # only on a terminal
        while batch := list(itertools.islice(windows, together)):
            for each in score(workspace, batch, with_gaps=False):
                total, count = total - each.total, count + len(each.logprobs)
            bar.update(count - bar.n)
    return math.inf if total / count > 700 else math.exp(total / count)


def _windows(ids: np.ndarray, context: int, stride: int) -> Iterator[Passage]:
    """Each token is scored once, by the first window that can. No window can score its own first token."""
    done = 0
    for start in range(0, len(ids) - 1, stride):
        end = min(start + context, len(ids))
        yield Passage(ids[start:end], max(done - start, 1))
        if (done := end) == len(ids):
            return
