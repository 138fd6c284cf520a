"""y = x W^T + bias, then an epilogue: the mathematics that matmul and matvec share."""

import math
from typing import Any

import numpy as np

from gpt2lab.ops._call import Call
from gpt2lab.ops._data import DATA, blank, random
from gpt2lab.ops._gelu import TELLING_INPUT, exact_gelu, gelu, gelu_defines
from gpt2lab.ops._op import choice
from gpt2lab.ops._variant import Shape
from gpt2lab.runtime._compiler import Defines

_EPILOGUES = {"none": 0, "gelu": 1, "residual": 2, "exact_gelu": 1}  # the numbers of kernels/common/epilogue.cuh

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


def reference(y: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray, *, epilogue: str, **_: object) -> None:
    product = x @ w.T
    product += bias
    if epilogue == "residual":
        y += product
    elif epilogue == "exact_gelu":
        y[...] = exact_gelu(product)
    else:
        y[...] = gelu(product) if epilogue == "gelu" else product


def writes_float32(shape: Shape) -> bool:
    """The residual stream and the logits are float32 in either precision."""
    return shape["logits"] or shape["epilogue"] == "residual"


def arguments(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    M, N, K = (shape[size] for size in "MNK")
    out = np.dtype(np.float32) if writes_float32(shape) else real
    arrays = {
        "y": random(generator, (M, N), out) if shape["epilogue"] == "residual" else blank((M, N), out),
        "x": random(generator, (M, K), real, data=shape["data"]),
        "w": random(generator, (N, K), real, 1 / math.sqrt(K)),
        "bias": random(generator, (N,), np.float32),
    }
    if shape["epilogue"] == "exact_gelu":  # even rows tell the two forms apart, and odd rows reach far to both sides
        arrays["bias"] *= 0.1
        arrays["bias"] += TELLING_INPUT
        arrays["x"][::2] *= 0.25
        arrays["x"][1::2] *= 3
    return arrays


def defines(shape: Shape) -> Defines:
    out, epilogue = "float" if writes_float32(shape) else "Real", shape["epilogue"]
    return {"Out": out, "EPILOGUE": _EPILOGUES[epilogue], **gelu_defines(epilogue == "exact_gelu")}


def least_bytes(shape: Shape, real: int) -> int:
    M, N, K = (shape[size] for size in "MNK")
    out = 8 if shape["epilogue"] == "residual" else 4 if shape["logits"] else real
    return real * (M * K + N * K) + 4 * N + out * M * N


def operands(call: Call) -> tuple[Any, ...]:
    """The arguments of nearly every matmul kernel."""
    return call.y, call.x, call.w, call.bias, call.M, call.N, call.K


LINEAR: dict[str, Any] = {
    "sizes": ("M", "N", "K"),
    "options": {"epilogue": choice(*_EPILOGUES), "logits": choice(False, True), "data": DATA},
    "outputs": ("y",),
    "reference": reference,
    "arguments": arguments,
    "defines": defines,
    "flops": lambda shape: 2 * shape["M"] * shape["N"] * shape["K"],
    "least_bytes": least_bytes,
}
