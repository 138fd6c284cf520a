"""classifier: logits to each token's cross-entropy loss, and if asked to its probabilities and gradients."""

import numpy as np

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.op import PEAK, ArraySpec, Op, choice, peak_index, random
from gpt2lab.ops.variant import Shape, Variant, multiple_of
from gpt2lab.runtime.compiler import Defines
from gpt2lab.runtime.device import Array

# Each option, and the array that it adds.
_OPTIONAL_OUTPUTS = {"probabilities": "token_probabilities", "gradients": "logit_gradients"}


def reference(
    losses: np.ndarray,
    logits: np.ndarray,
    targets: np.ndarray,
    token_probabilities: np.ndarray | None = None,
    logit_gradients: np.ndarray | None = None,
    *,
    V: int,
    **_: object,
) -> None:
    """A row's gradients are those of its own loss, not of the mean. It goes a row at a time, to stay in the cache."""
    for row, target in enumerate(targets):
        shifted = logits[row, :V] - logits[row, :V].max()
        weights = np.exp(shifted)
        total = weights.sum()
        losses[row] = np.log(total) - shifted[target]
        for output in token_probabilities, logit_gradients:
            if output is not None:
                output[row, :V] = weights / total
                output[row, V:] = 0
        if logit_gradients is not None:
            logit_gradients[row, target] -= 1


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """The logits spread widely, so that a few tokens hold most of a row, as in a real model.

    Were all 50,257 equally likely, every probability would be a subnormal float16, with few digits to check.
    """
    M, V, P = shape["M"], shape["V"], shape["P"]
    dtype = np.float32 if shape["wide"] else real
    logits = random(generator, (M, P), dtype, 3, shape["data"])
    logits[:, V:] = 0
    targets = generator.integers(V, size=(M,)).astype(np.int32)
    targets[-1] = V - 1  # next to the padding
    if shape["data"] == "peaks":
        logits[-1, V - 1] = 15  # most of the row's probability, so that the loss shows a sum that stops short
        # The target is near the peak, or else its loss would dwarf the errors of the other rows.
        logits[1:-1:2, V - 1], targets[1:-1:2] = PEAK - 10, V - 1
        logits[1:-1:2, peak_index(V - 1)] = PEAK
    if shape["data"] == "diagonal":  # each column dominates one row, so a reduction that skips any column is noticed
        np.fill_diagonal(logits[:, :V], PEAK)
    return {"logits": logits, "targets": targets}


def logit_type(shape: Shape) -> str:
    return "float32" if shape["wide"] else "activations"


def defines(shape: Shape) -> Defines:
    wanted = {option.upper(): int(shape[option]) for option in _OPTIONAL_OUTPUTS}
    return {"Logit": "float" if shape["wide"] else "Real", **wanted}


def least_bytes(shape: Shape, real: int) -> int:
    written = shape["P"] * sum(shape[option] for option in _OPTIONAL_OUTPUTS)
    return shape["M"] * ((4 if shape["wide"] else real) * (shape["V"] + written) + 8)


def optional_outputs(call: Call) -> list[Array]:
    """The logits stand in for an output that was not asked for: the kernel is compiled never to touch it."""
    return [getattr(call, name if getattr(call, option) else "logits") for option, name in _OPTIONAL_OUTPUTS.items()]


def softmax_in_memory(call: Call) -> None:
    M, V, P, threads = call.M, call.V, call.P, call.THREADS
    logarithms = call.scratch("log probabilities", (M, P), np.float32)
    call.launch("log_softmax", M, threads, logarithms, call.logits, V, P)
    call.launch("pick_losses", blocks_for(M, threads), threads, call.losses, logarithms, call.targets, M, P)
    if call.probabilities or call.gradients:
        call.launch("write_gradients", M, threads, *optional_outputs(call), logarithms, call.targets, P)


def one_warp_per_row(call: Call) -> None:
    arrays = call.losses, *optional_outputs(call), call.logits, call.targets
    call.launch("classifier", blocks_for(call.M, call.WARPS), (32, call.WARPS), *arrays, call.M, call.V, call.P)


def one_block_per_row(call: Call) -> None:
    arrays = call.losses, *optional_outputs(call), call.logits, call.targets
    call.launch("classifier", call.M, call.THREADS, *arrays, call.V, call.P)


CLASSIFIER = Op(
    name="classifier",
    summary="The cross-entropy of M rows of V logits, each padded to P; optionally probabilities and gradients too.",
    formula=(
        "losses[m] = log(the sum over v < V of exp(logits[m][v])) - logits[m][targets[m]]\n"
        "token_probabilities[m] = the row's softmax, and logit_gradients[m] = the same, less 1 at the target"
    ),
    sizes=("M", "V", "P"),
    options={
        "probabilities": choice(False, True),
        "gradients": choice(False, True),
        "wide": choice(False, True),  # float32 logits in either precision
        "data": choice("normal", "outliers", "negative", "peaks", "diagonal"),
    },
    valid=lambda shape: "V must be at most P" if shape["V"] > shape["P"] else None,
    arrays=[
        ArraySpec("losses", "out", "M", "float32"),
        ArraySpec("token_probabilities", "out", "M, P", logit_type, "0 from V on", only_if="probabilities"),
        ArraySpec("logit_gradients", "out", "M, P", logit_type, "0 from V on", only_if="gradients"),
        ArraySpec("logits", "in", "M, P", logit_type, "the first V of a row are real; Logit is float or Real"),
        ArraySpec("targets", "in", "M", "int32"),
    ],
    reference=reference,
    inputs=inputs,
    defines=defines,
    flops=lambda shape: shape["M"] * shape["V"] * (7 if shape["probabilities"] or shape["gradients"] else 4),
    least_bytes=least_bytes,
    teaching_shape={"M": 8, "V": 2001, "P": 2048, "gradients": True},
    awkward_shapes=[
        {"M": 1, "V": 1, "P": 8},
        {"M": 3, "V": 7, "P": 7, "probabilities": True, "gradients": True},
        {"M": 5, "V": 65, "P": 128, "probabilities": True, "gradients": True, "data": "negative"},
        {"M": 3, "V": 1000, "P": 1000, "data": "outliers"},
        {"M": 9, "V": 203, "P": 256, "wide": True, "data": "negative"},
        {"M": 2, "V": 17003, "P": 17024, "probabilities": True, "gradients": True},
    ],
    large_shapes=[
        {"M": 1, "V": 25000, "P": 25000},  # a long row with no padding to hide a read past its end
        {"M": 260, "V": 9, "P": 16, "gradients": True},
        {"M": 1030, "V": 1030, "P": 1032, "data": "diagonal"},
        {"M": 3, "V": 50257, "P": 50304, "wide": True, "data": "peaks"},
        {"M": 3, "V": 50257, "P": 50304, "probabilities": True, "gradients": True, "data": "peaks"},
    ],
    real_shapes={
        "loss": {"M": 4096, "V": 50257, "P": 50304},
        "gradients": {"M": 2048, "V": 50257, "P": 50304, "gradients": True},
    },
    variants=[
        Variant(
            name="unfused",
            idea="Write the whole softmax to memory, then read it back for the loss and for the gradients.",
            parameters={"THREADS": (256, 128, 512, 1024)},
            launch=softmax_in_memory,
        ),
        Variant(
            name="warp",
            idea="One kernel: a warp finds its row's maximum and sum in one pass, and the softmax is never stored.",
            parent="unfused",
            parameters={"WARPS": (4, 1, 2, 8)},
            launch=one_warp_per_row,
        ),
        Variant(
            name="block",
            idea="A block reads one row 128 bits at a time; so few rows are under way that a second pass hits L2.",
            parent="warp",
            parameters={"THREADS": (1024, 128, 256, 512), "LOADS": (4, 1, 2, 8)},
            constraints=(multiple_of("P", 8),),
            alignment=16,
            launch=one_block_per_row,
        ),
    ],
    fastest=("block", "warp", "unfused"),
)
