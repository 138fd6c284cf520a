"""Which keys a query sees: the options and the reference that softmax and both attentions share."""

import numpy as np

from gpt2lab.ops._call import Call
from gpt2lab.ops._op import count
from gpt2lab.ops._variant import Shape

MASK_OPTIONS = {
    "window": count(None, "Query t sees the keys t - window to t, and the first `sinks` keys, but never a later one."),
    "sinks": count(0),
}


def visible(queries: np.ndarray, key_count: int, window: int | None, sinks: int) -> np.ndarray:
    """For each query position, which keys it sees: itself, `window` before it, and the first `sinks`."""
    keys, queries = np.arange(key_count), queries[:, None]
    if window is None:
        return keys <= queries
    return (keys <= queries) & ((keys >= queries - min(window, key_count)) | (keys < min(sinks, key_count)))


def visible_pairs(shape: Shape) -> int:
    """How many (query, key) pairs one head of T tokens has."""
    seen = np.arange(1, shape["T"] + 1)
    return int((seen if shape["window"] is None else seen.clip(max=shape["window"] + 1 + shape["sinks"])).sum())


def masked_softmax(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    scores = np.where(mask, scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def window_and_sinks(call: Call, key_count: int) -> tuple[int, int]:
    return clamped_mask(call.window, call.sinks, key_count)


def clamped_mask(window: int | None, sinks: int, key_count: int) -> tuple[int, int]:
    """As a kernel takes them: no window is a window as long as the sequence."""
    return key_count if window is None else min(window, key_count), min(sinks, key_count)
