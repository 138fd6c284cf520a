"""y = x W^T + bias, and its fused forms: the mathematics that matmul and matvec share."""

import math
from typing import Any

import numpy as np

from gpt2lab.ops import classifier, layernorm, store_kv
from gpt2lab.ops.call import Call
from gpt2lab.ops.gelu import TELLING_INPUT, exact_gelu, gelu, gelu_defines
from gpt2lab.ops.op import DATA, ArraySpec, FusedForm, choice, positive, random
from gpt2lab.ops.variant import Shape
from gpt2lab.runtime.compiler import Defines

_EPILOGUE_NUMBERS = {"gelu": 1, "exact_gelu": 1, "residual": 2}  # as in kernels/common/epilogue.cuh
_LOGIT_MEAN = -100  # about GPT-2's

# The rows of x vary; these are GPT-2's five matrices.
_MATRICES: dict[str, Shape] = {
    "up": {"N": 3072, "K": 768},
    "qkv": {"N": 2304, "K": 768},
    "proj": {"N": 768, "K": 768},
    "down": {"N": 768, "K": 3072},
    "head": {"N": 50304, "K": 768, "logits": True},
}


def real_shapes(rows: int, suffix: str = "") -> dict[str, Shape]:
    return {name + suffix: {"M": rows, **matrix} for name, matrix in _MATRICES.items()}


def _whole_sequences(shape: Shape) -> str | None:
    if shape["M"] % shape["T"] or shape["N"] % (3 * shape["D"]) or shape["T"] > shape["S"]:
        return "M must be a multiple of T, N a multiple of 3 D, and T at most S"
    return None


def _vocabulary_fits(shape: Shape) -> str | None:
    return "V must be at most N" if shape["V"] > shape["N"] else None


def _norm_arrays(size: str) -> list[ArraySpec]:
    return [ArraySpec(name, "in", size, "float32", "of the LayerNorm") for name in ("gain", "shift")]


ELEMENTWISE_FORMS = (
    FusedForm(name="gelu", summary="Apply the tanh form of GELU to y.", replaces="gelu"),
    FusedForm(
        name="residual",
        summary="Add the product to y, the float32 residual stream.",
        replaces="residual",
        arrays=[ArraySpec("y", "inout", "M, N", "float32")],
    ),
    FusedForm(
        name="exact_gelu",
        summary="Apply the exact GELU to y.",
        replaces="gelu",
        shapes=[{"M": 5, "N": 72, "K": 40}],
    ),
)
PROMPT_FORMS = (
    FusedForm(
        name="kv_cache",
        summary="y holds q, k and v for sequences of T tokens. Also write k and v to a cache with room for S.",
        replaces="store_kv",
        options={"T": positive(None), "S": positive(None), "D": positive(None)},
        valid=_whole_sequences,
        arrays=[ArraySpec(name, "out", "M / T, N / (3 * D), S, D") for name in ("keys", "values")],
        shapes=[{"M": 111, "N": 384, "K": 128, "T": 37, "S": 50, "D": 64}],
        real_shapes=[{"M": 1028, **_MATRICES["qkv"], "T": 257, "S": 300, "D": 64}],
    ),
    FusedForm(
        name="residual_layernorm",
        summary="Add the product to y, the float32 residual stream, and write the LayerNorm of the sum.",
        replaces="layernorm",
        options={"epsilon": layernorm.EPSILON},
        arrays=[ArraySpec("y", "inout", "M, N", "float32"), ArraySpec("normed", "out", "M, N"), *_norm_arrays("N")],
        shapes=[{"M": 70, "N": 128, "K": 128, "epsilon": 0.1}],
        real_shapes=[{"M": 257, **_MATRICES["down"]}, {"M": 4096, **_MATRICES["proj"]}],
    ),
    FusedForm(
        name="centred_logits",
        summary="Store the first V columns as activations, each group of G less its maximum, and the maxima apart.",
        options={"V": positive(None), "G": choice(192, 64, 128, 256)},
        valid=_vocabulary_fits,
        arrays=[ArraySpec("y", "out", "M, N", columns="V"), ArraySpec("offsets", "out", "ceil(V / G), M", "float32")],
        shapes=[{"M": 130, "N": 1024, "K": 128, "V": 1001}],
        real_shapes=[{"M": 257, "N": 50304, "K": 768, "V": 50257}],
    ),
    FusedForm(
        name="loss",
        summary="Store no logits, but the cross-entropy of each row's target among the first V columns.",
        replaces="classifier",
        options={"V": positive(None)},
        valid=_vocabulary_fits,
        arrays=[
            ArraySpec("losses", "out", "M", "float32"),
            ArraySpec("gaps", "out", "M", "float32", "how far the target's logit lies below the best"),
            ArraySpec("targets", "in", "M", "int32"),
        ],
        drops=("y",),
        shapes=[{"M": 130, "N": 1024, "K": 128, "V": 1001}],
        real_shapes=[{"M": 257, "N": 50304, "K": 768, "V": 50257}],
    ),
)
LAYERNORM_FIRST = FusedForm(
    name="layernorm",
    key="prologue",
    summary="x is the float32 residual stream: multiply its LayerNorm.",
    replaces="layernorm",
    options={"epsilon": layernorm.EPSILON},
    arrays=[ArraySpec("x", "in", "M, K", "float32"), *_norm_arrays("K")],
    shapes=[
        {"M": 1, "N": 65, "K": 104, "epilogue": "gelu", "epsilon": 0.1},
        {"M": 1, "N": 25, "K": 768, "data": "negative"},
        {"M": 1, "N": 25, "K": 768, "data": "outliers"},
    ],
    real_shapes=[{"M": 1, **_MATRICES["qkv"]}],
)


def reference(x: np.ndarray, w: np.ndarray, bias: np.ndarray, *, epilogue: str, **given: Any) -> None:
    """`given` has the outputs, the other arrays of a fused form, and the shape."""
    if given.get("prologue") == "layernorm":
        x = _normed(x, given)
    product, y = x @ w.T, given.get("y", np.empty(0))
    product += bias
    match epilogue:
        case "none":
            y[...] = product
        case "gelu":
            y[...] = gelu(product)
        case "exact_gelu":
            y[...] = exact_gelu(product)
        case "residual":
            y += product
        case "residual_layernorm":
            y += product
            given["normed"][...] = _normed(y, given)
        case "kv_cache":
            y[...] = product
            B, H, _, D = given["keys"].shape
            store_kv.reference(given["keys"], given["values"], product, B=B, T=given["T"], H=H, D=D)
        case "centred_logits":
            for group, first in enumerate(range(0, given["V"], given["G"])):
                columns = slice(first, min(first + given["G"], given["V"]))
                given["offsets"][group] = largest = product[:, columns].max(axis=1)
                y[:, columns] = product[:, columns] - largest[:, None]
        case "loss":
            classifier.reference(given["losses"], product, given["targets"], V=given["V"])
            find_gaps(given["gaps"], product, given["targets"], given["V"])


def find_gaps(gaps: np.ndarray, logits: np.ndarray, targets: np.ndarray, V: int, P: int = 0) -> None:
    with np.errstate(invalid="ignore"):
        gaps[...] = logits[:, :V].max(axis=1) - logits[np.arange(len(logits)), targets]


def _normed(x: np.ndarray, given: dict[str, Any]) -> np.ndarray:
    normed = np.empty_like(x)
    layernorm.reference(normed, x, given["gain"], given["shift"], epsilon=given["epsilon"])
    return normed


def writes_float32(shape: Shape) -> bool:
    """The residual stream and the logits are float32 in either precision."""
    return shape["logits"] or shape["epilogue"] == "residual"


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    M, N, K = (shape[size] for size in "MNK")
    arrays = {"y": random(generator, (M, N), np.float32)} if shape["epilogue"] == "residual" else {}
    if shape.get("prologue") == "layernorm":
        arrays |= layernorm.inputs({**shape, "C": K}, real, generator)
    else:
        arrays["x"] = random(generator, (M, K), real, data=shape["data"])
    arrays |= {"w": random(generator, (N, K), real, 1 / math.sqrt(K)), "bias": random(generator, (N,), np.float32)}
    if shape["epilogue"] == "exact_gelu":  # even rows tell the two forms apart, and odd rows reach far to both sides
        arrays["bias"] *= 0.1
        arrays["bias"] += TELLING_INPUT
        arrays["x"][::2] *= 0.25
        arrays["x"][1::2] *= 3
    if V := shape.get("V"):  # every real logit lies far below those of the padding, which must not count
        arrays["bias"][:V] += _LOGIT_MEAN
        arrays["targets"] = np.append(generator.integers(V, size=M - 1), V - 1)
    return arrays


def defines(shape: Shape) -> Defines:
    out, epilogue = "float" if writes_float32(shape) else "Real", shape["epilogue"]
    return {"Out": out, "EPILOGUE": _EPILOGUE_NUMBERS.get(epilogue, 0), **gelu_defines(epilogue == "exact_gelu")}


def least_bytes(shape: Shape, real: int) -> int:
    """The vectors of a fused form are too small to count."""
    M, N, K = (shape[size] for size in "MNK")
    fused = {"residual": 8, "residual_layernorm": 8 + real, "kv_cache": real * 5 / 3, "loss": 0}
    out = fused.get(shape["epilogue"], 4 if shape["logits"] else real)
    return real * (M * K + N * K) + 4 * N + round(out * M * N)


def operands(call: Call) -> tuple[Any, ...]:
    """The arguments of nearly every matmul kernel."""
    return call.y, call.x, call.w, call.bias, call.M, call.N, call.K


def linear(*forms: FusedForm) -> dict[str, Any]:
    """The fields that the two ops share, for one with these fused forms besides the elementwise ones."""
    all_forms = *ELEMENTWISE_FORMS, *forms
    epilogues = choice("none", *(form.name for form in all_forms if form.key == "epilogue"))
    return {
        "formula": "y[m][n] = bias[n] + the sum over k of x[m][k] * w[n][k]",
        "sizes": ("M", "N", "K"),
        "options": {"epilogue": epilogues, "logits": choice(False, True), "data": DATA},
        "valid": _one_kind_of_output,
        "arrays": [
            ArraySpec(
                "y",
                "out",
                "M, N",
                _output_type,
                "Out is float for the logits and the residual stream, and else Real",
            ),
            ArraySpec("x", "in", "M, K"),
            ArraySpec("w", "in", "N, K", "weights", "a row for each column of y"),
            ArraySpec("bias", "in", "N", "float32"),
        ],
        "forms": all_forms,
        "reference": reference,
        "inputs": inputs,
        "defines": defines,
        "flops": lambda shape: 2 * shape["M"] * shape["N"] * shape["K"],
        "least_bytes": least_bytes,
    }


def _output_type(shape: Shape) -> str:
    return "float32" if writes_float32(shape) else "activations"


def _one_kind_of_output(shape: Shape) -> str | None:
    if shape["logits"] and any(form.name == shape["epilogue"] for form in PROMPT_FORMS):
        return f"logits=True does not go with the epilogue {shape['epilogue']}, which has its own outputs"
    return None
