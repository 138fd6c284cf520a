"""sample: choose each row's next token, without leaving the device."""

import math
from typing import Any

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import PEAK, ArraySpec, Op, Option, choice, count, is_whole, peak_index, random
from gpt2lab.ops.variant import Constraint, Shape, Variant

_THREADS = 1024


def waiting_times(seed: int, position: int, V: int) -> np.ndarray:
    """An exponential random number for each token: kernels/common/random.cuh, in NumPy."""

    def mix(bits: np.ndarray) -> np.ndarray:
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return bits ^ bits >> 31

    counters = (position << 32) + np.arange(1, V + 1, dtype=np.uint64)
    bits = mix(mix(np.array([seed % 2**64], np.uint64)) + counters * 0x9E3779B97F4A7C15)
    return -np.log1p(-((bits >> 41) + 0.5) / 2**23)


def kept_weights(logits: np.ndarray, temperature: float, top_k: int | None, top_p: float) -> np.ndarray:
    """Unnormalized probabilities, zero for a token that is cut. top-k comes first, as in transformers; ties stay."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if top_k is not None and top_k < logits.size:
        weights[logits < np.partition(logits, -top_k)[-top_k]] = 0
    if top_p < 1:
        falling = np.sort(weights)[::-1]
        mass = np.cumsum(falling)
        weights[weights < falling[np.searchsorted(mass, top_p * mass[-1])]] = 0
    return weights


def reference(
    tokens: np.ndarray,
    positions: np.ndarray,
    logits: np.ndarray,
    *,
    S: int,
    V: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int,
    seeds: np.ndarray | None = None,
    **_: object,
) -> None:
    """Write each row's token after its position, and move the position on. A row that is full stays as it is."""
    for b, row in enumerate(logits[:, :V]):
        position = int(positions[b]) + 1
        if position < S:
            if temperature > 0:
                own_seed = seed + b if seeds is None else int(seeds[b])
                row = kept_weights(row, temperature, top_k, top_p) / waiting_times(own_seed, position, V)
            tokens[b, position], positions[b] = row.argmax(), position


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    B, S, V, P = (shape[size] for size in "BSVP")
    logits = random(generator, (B, P), np.float32, 3, shape["data"])
    if shape["data"] == "ties":  # every logit comes three times
        logits[:] = logits[:, np.arange(P) % blocks_for(V, 3)]
    logits[:, V:] = 0  # as the padding of the real head is, and above every real logit where those are negative
    positions = np.arange(B, dtype=np.int32) % S
    if shape["data"] == "peaks":
        logits[1::3, peak_index(V)] = logits[2::3, V - 1] = PEAK
        positions = (S - 2 - positions) % S  # the tokens go far along their rows too
    seeds = generator.integers(2**64, size=B, dtype=np.uint64)
    return {"tokens": np.full((B, S), -1, np.int32), "positions": positions, "logits": logits, "seeds": seeds}


def scalars(shape: Shape) -> dict[str, float]:
    """A temperature of 0 keeps the best token alone."""
    return {
        "inverse_temperature": inverse_temperature(shape["temperature"]),
        "top_k": 1 if shape["temperature"] == 0 else min(shape["top_k"] or shape["V"], shape["V"]),
        "top_p": float(shape["top_p"]),
        "seed": shape["seed"] % 2**64,
    }


def _operands(call: Call) -> tuple[Any, ...]:
    return call.tokens, call.positions, call.logits, call.S, call.V, call.P


def _seed(call: Call) -> Any:
    return call.seeds if call.row_seeds else call.seed % 2**64


def greedy(call: Call) -> None:
    call.launch("sample", call.B, _THREADS, *_operands(call), defines={"PER_THREAD": blocks_for(call.V, _THREADS)})


def draw(call: Call) -> None:
    cuts = map(call.value_of, ("inverse_temperature", "top_k", "top_p"))
    call.launch(
        "sample",
        call.B,
        _THREADS,
        *(*_operands(call), *cuts, _seed(call)),
        defines={"PER_THREAD": blocks_for(call.V, _THREADS)},
    )


def many_blocks_per_row(call: Call) -> None:
    blocks = blocks_for(call.V, call.THREADS * call.PER_THREAD)
    block_bests = call.scratch("block_bests", (call.B, blocks, 3), np.float32)
    arrivals = call.scratch("arrivals", (call.B,), np.uint32, zeroed=True)
    call.launch(
        "sample",
        (call.B, blocks),
        call.THREADS,
        *(call.tokens, call.positions, block_bests, arrivals, call.logits, call.S, call.V, call.P),
        *(call.temperature == 0, inverse_temperature(call.temperature), _seed(call)),
    )


def inverse_temperature(temperature: float) -> float:
    """The temperature is held to where float32 has its inverse."""
    return 1 / min(max(temperature, 1e-30), 1e30)


def _has_no_cut(shape: Shape) -> bool:
    return shape["temperature"] == 0 or ((shape["top_k"] or shape["V"]) >= shape["V"] and shape["top_p"] == 1)


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else math.nan


SAMPLE = Op(
    name="sample",
    summary="Append a token to each of B rows with room for S, from the first V of its P logits.",
    formula=(
        "If p = positions[b] + 1 is below S: tokens[b][p] = the token drawn, and positions[b] = p.\n"
        "Of the tokens v that top_k and then top_p keep, draw the one with the largest\n"
        "exp(logits[b][v] inverse_temperature) / waiting_time(seed + b, p, v), which common/random.cuh has."
    ),
    scalars=scalars,
    sizes=("B", "S", "V", "P"),
    options={
        "temperature": Option(0.0, "0 or more", lambda value: 0 <= _number(value) < math.inf),
        "top_k": Option(None, "a whole number of 1 or more", lambda value: value is None or is_whole(value, 1)),
        "top_p": Option(1.0, "from 0 to 1", lambda value: 0 <= _number(value) <= 1),
        "seed": count(0),
        "row_seeds": choice(False, True),  # a model asks this of the shipped kernels alone
        "data": choice("normal", "outliers", "negative", "peaks", "ties"),
    },
    valid=lambda shape: "V must be at most P" if shape["V"] > shape["P"] else None,
    arrays=[
        ArraySpec("tokens", "inout", "B, S", "int32"),
        ArraySpec("positions", "inout", "B", "int32", "of each row's last token"),
        ArraySpec("logits", "in", "B, P", "float32", "the first V of a row are real"),
        ArraySpec("seeds", "in", "B", "uint64", "in place of seed + b", only_if="row_seeds", is_internal=True),
    ],
    reference=reference,
    inputs=inputs,
    defines=lambda shape: {"ROW_SEEDS": 1} if shape["row_seeds"] else {},
    flops=lambda shape: shape["B"] * shape["V"],
    least_bytes=lambda shape, real: 4 * shape["B"] * shape["V"],
    teaching_shape={"B": 2, "S": 8, "V": 2000, "P": 2048},
    awkward_shapes=[
        {"B": 1, "S": 2, "V": 1, "P": 1},
        {"B": 4, "S": 4, "V": 65, "P": 128, "data": "negative"},
        {"B": 3, "S": 9, "V": 2500, "P": 2560},
        {"B": 8, "S": 9, "V": 65, "P": 128, "temperature": 2.0, "seed": 5, "data": "negative"},
        {"B": 8, "S": 9, "V": 2500, "P": 2560, "temperature": 9.0, "top_k": 5, "seed": 2**63},
        {"B": 12, "S": 9, "V": 65, "P": 128, "temperature": 50.0, "top_k": 2},  # the last token that is kept often wins
        {"B": 12, "S": 9, "V": 66, "P": 128, "temperature": 50.0, "top_k": 4, "data": "ties"},
        {"B": 8, "S": 9, "V": 65, "P": 128, "temperature": 3.0, "top_p": 0.5},
        {"B": 8, "S": 9, "V": 2500, "P": 2560, "temperature": 4.0, "top_k": 40, "top_p": 0.3},
        {"B": 2, "S": 9, "V": 65, "P": 128, "temperature": 1e-8, "top_k": 1000, "top_p": 0.0},
    ],
    large_shapes=[
        {"B": 40, "S": 1024, "V": 65, "P": 128},
        {"B": 4, "S": 1024, "V": 50257, "P": 50304, "data": "peaks"},
        {"B": 4, "S": 1024, "V": 50257, "P": 50304, "temperature": 2.0, "seed": 1, "data": "peaks"},
        {"B": 4, "S": 1024, "V": 50257, "P": 50304, "temperature": 2.0, "top_k": 50, "top_p": 0.9, "data": "peaks"},
    ],
    real_shapes={
        "greedy": {"B": 1, "S": 8192, "V": 50257, "P": 50304},
        "temperature": {"B": 1, "S": 8192, "V": 50257, "P": 50304, "temperature": 0.8},
        "top-k and top-p": {"B": 32, "S": 8192, "V": 50257, "P": 50304, "temperature": 0.8, "top_k": 50, "top_p": 0.9},
    },
    variants=[
        Variant(
            name="argmax",
            idea="A block finds its row's largest logit.",
            constraints=(Constraint("a temperature of 0", lambda shape: shape["temperature"] == 0),),
            launch=greedy,
        ),
        Variant(
            name="threshold",
            idea="Find the cuts of top-k and top-p by bisection, with no sort, and draw by the Gumbel-max trick.",
            parent="argmax",
            launch=draw,
        ),
        Variant(
            name="rejection",
            idea="Bound top-k by the threads' maxima; for top-p, draw first, and draw again if the token is cut.",
            parent="threshold",
            launch=draw,
        ),
        Variant(
            name="spread",
            idea="With no cut, let many blocks a row each find their best candidate.",
            parent="threshold",
            parameters={"THREADS": (256, 128, 512), "PER_THREAD": (8, 4, 16)},
            constraints=(Constraint("a temperature of 0, or neither top-k nor top-p", _has_no_cut),),
            launch=many_blocks_per_row,
        ),
    ],
    fastest=("argmax", "spread", "rejection"),
)
