"""embed: token ids to the first residual stream."""

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import ArraySpec, Op
from gpt2lab.ops.variant import Shape, Variant, multiple_of


def reference(
    x: np.ndarray, tokens: np.ndarray, starts: np.ndarray, wte: np.ndarray, wpe: np.ndarray, *, T: int, **_: object
) -> None:
    """Row b embeds the T tokens from position starts[b] on."""
    positions = starts[:, None] + np.arange(T)
    x[...] = (wte[np.take_along_axis(tokens, positions, axis=1)] + wpe[positions]).reshape(x.shape)


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """The last row ends at the last position, with the last token of the vocabulary."""
    B, T, S, V = (shape[size] for size in "BTSV")
    tokens = generator.integers(V, size=(B, S), dtype=np.int32)
    starts = generator.integers(S - T + 1, size=B, dtype=np.int32)
    tokens[-1, -1], starts[-1] = V - 1, S - T
    return {"tokens": tokens, "starts": starts}


def _scattered_tokens(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).integers(shape["V"], size=(shape["B"], shape["S"]))


def one_thread_per_element(call: Call) -> None:
    _launch(call, call.x.size)


def one_thread_per_pack(call: Call) -> None:
    _launch(call, call.x.size // 4)


def _launch(call: Call, threads: int) -> None:
    grid = blocks_for(threads, call.THREADS)
    arrays = call.x, call.tokens, call.starts, call.wte, call.wpe
    call.launch("embed", grid, call.THREADS, *arrays, call.B, call.T, call.S, call.C)


EMBED = Op(
    name="embed",
    summary="Add each token's embedding to its position's. B rows hold S tokens each, of which T are embedded.",
    formula=("x[b * T + t][c] = wte[tokens[b][p]][c] + wpe[p][c], where p = starts[b] + t"),
    sizes=("B", "T", "S", "C", "V"),
    valid=lambda shape: "T must be at most S" if shape["T"] > shape["S"] else None,
    arrays=[
        ArraySpec("x", "out", "B * T, C", "float32"),
        ArraySpec("tokens", "in", "B, S", "int32", typical=_scattered_tokens),
        ArraySpec("starts", "in", "B", "int32", "row b embeds the T tokens from position starts[b] on"),
        ArraySpec("wte", "in", "V, C", "weights", "a row a token"),
        ArraySpec("wpe", "in", "S, C", "float32", "a row a position"),
    ],
    reference=reference,
    inputs=inputs,
    flops=lambda shape: shape["B"] * shape["T"] * shape["C"],
    least_bytes=lambda shape, real: shape["T"] * shape["C"] * (shape["B"] * (4 + real) + 4),
    teaching_shape={"B": 2, "T": 16, "S": 16, "C": 128, "V": 100},
    awkward_shapes=[
        {"B": 1, "T": 1, "S": 1, "C": 7, "V": 3},
        {"B": 3, "T": 1, "S": 9, "C": 768, "V": 65},
        {"B": 2, "T": 33, "S": 40, "C": 104, "V": 65},
    ],
    large_shapes=[
        {"B": 2, "T": 33, "S": 40, "C": 1600, "V": 65},
        {"B": 2, "T": 9, "S": 12, "C": 8, "V": 50257},
        {"B": 4, "T": 1024, "S": 1024, "C": 8, "V": 65},
        {"B": 260, "T": 1, "S": 1024, "C": 8, "V": 65},
    ],
    real_shapes={"prefill": {"B": 4, "T": 1024, "S": 1024, "C": 768, "V": 50257}},
    variants=[
        Variant(
            name="naive",
            idea="A thread looks up and adds one element.",
            parameters={"THREADS": (256, 128, 512, 1024)},
            launch=one_thread_per_element,
        ),
        Variant(
            name="vector",
            idea="A thread looks up and adds four adjacent elements, with one wide load from each table.",
            parent="naive",
            parameters={"THREADS": (256, 128, 512, 1024)},
            constraints=(multiple_of("C", 4),),
            alignment=16,
            launch=one_thread_per_pack,
        ),
    ],
    fastest=("vector", "naive"),
)
