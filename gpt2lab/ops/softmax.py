"""softmax: attention scores to probabilities, under the mask that both attentions share."""

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import PEAK, SCORE_DATA, ArraySpec, Op, count, random
from gpt2lab.ops.variant import Shape, Variant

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


def mask_scalars(shape: Shape, size: str) -> dict[str, int]:
    """`size` is the one that counts the keys."""
    return dict(zip(("window", "sinks"), clamped_mask(shape["window"], shape["sinks"], shape[size]), strict=True))


def clamped_mask(window: int | None, sinks: int, key_count: int) -> tuple[int, int]:
    """As a kernel takes them: no window is a window as long as the sequence."""
    return key_count if window is None else min(window, key_count), min(sinks, key_count)


def reference(
    probabilities: np.ndarray, scores: np.ndarray, *, T: int, window: int | None, sinks: int, **_: object
) -> None:
    """A hidden key's score is never read, and its probability is written as 0."""
    probabilities[...] = masked_softmax(scores, visible(np.arange(T), T, window, sinks))


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    H, T = shape["H"], shape["T"]
    scores = random(generator, (H, T, T), np.float32, 2, shape["data"])
    if shape["data"] == "peaks":
        queries = np.arange(1, T, 2)
        scores[:, queries, generator.integers(queries + 1)] += PEAK
    scores[:, ~visible(np.arange(T), T, shape["window"], shape["sinks"])] = np.nan
    return {"scores": scores}


def one_thread_per_row(call: Call) -> None:
    rows = call.H * call.T
    mask = window_and_sinks(call, call.T)
    grid = blocks_for(rows, call.THREADS)
    call.launch("softmax", grid, call.THREADS, call.probabilities, call.scores, rows, call.T, *mask)


def one_block_per_row(call: Call) -> None:
    mask = window_and_sinks(call, call.T)
    call.launch("softmax", call.H * call.T, call.THREADS, call.probabilities, call.scores, call.T, *mask)


def one_warp_per_row(call: Call) -> None:
    rows = call.H * call.T
    mask = window_and_sinks(call, call.T)
    grid, block = blocks_for(rows, call.WARPS), (32, call.WARPS)
    call.launch("softmax", grid, block, call.probabilities, call.scores, rows, call.T, *mask)


SOFTMAX = Op(
    name="softmax",
    summary="Turn H matrices of T x T float32 scores into probabilities over the keys that each query sees.",
    formula=("probabilities[h][t][j] = exp(scores[h][t][j]) / its sum over the keys j that query t sees"),
    scalars=lambda shape: mask_scalars(shape, "T"),
    sizes=("H", "T"),
    options={**MASK_OPTIONS, "data": SCORE_DATA},
    arrays=[
        ArraySpec("probabilities", "out", "H, T, T", holds="0 for a hidden key"),
        ArraySpec("scores", "in", "H, T, T", "float32", "a row a query; a hidden key's score may be NaN"),
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: 5 * shape["H"] * visible_pairs(shape),
    least_bytes=lambda shape, real: shape["H"] * (4 * visible_pairs(shape) + real * shape["T"] ** 2),
    teaching_shape={"H": 1, "T": 128},
    awkward_shapes=[
        {"H": 1, "T": 1},
        {"H": 3, "T": 33, "data": "negative"},
        {"H": 1, "T": 40, "data": "outliers"},
        {"H": 1, "T": 132, "window": 17, "sinks": 3},
        {"H": 2, "T": 9, "window": 0},
    ],
    large_shapes=[
        {"H": 1, "T": 1024, "data": "peaks"},
        {"H": 100, "T": 5},
        {"H": 2, "T": 330, "window": 140, "sinks": 133},
    ],
    real_shapes={"prefill": {"H": 48, "T": 1024}},
    variants=[
        Variant(
            name="naive",
            idea="A thread walks one row three times: for the maximum, the sum and the output.",
            parameters={"THREADS": (128, 32, 64, 256)},
            launch=one_thread_per_row,
        ),
        Variant(
            name="block",
            idea="A block shares one row, so that its three passes are coalesced.",
            parent="naive",
            parameters={"THREADS": (128, 32, 64, 256, 512, 1024)},
            launch=one_block_per_row,
        ),
        Variant(
            name="online",
            idea="A warp finds the maximum and the sum in one pass, correcting the sum as the maximum grows.",
            parent="block",
            parameters={"WARPS": (4, 1, 2, 8, 16)},
            launch=one_warp_per_row,
        ),
        Variant(
            name="online_unrolled",
            idea="In the write pass a lane takes four adjacent keys, with one wide load and one wide store.",
            parent="online",
            parameters={"WARPS": (4, 1, 2, 8, 16)},
            alignment=16,
            launch=one_warp_per_row,
        ),
    ],
    fastest=("online_unrolled", "online", "block", "naive"),
)
