"""quantized_matvec: matvec with weights of 8 or 4 bits, which become numbers only in registers."""

from typing import Any

import numpy as np

from gpt2lab.ops import linear
from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.matvec import warps_split_the_sum
from gpt2lab.ops.op import ArraySpec, Op, Option, is_whole
from gpt2lab.ops.quantized import BITS, GROUP, Packing
from gpt2lab.ops.variant import Shape, Variant, multiple_of

_FLOAT = linear.linear()
_ROW_BYTES = "STRIPS * 16 * ceil(ceil(K / STRIPS / 32) * (7 * BITS / 2 + 6) / 16)"
_MEANING = (
    "A row of w is a QuantizedRow<BITS, DEPTH, STRIPS> of common/quantized.cuh. All three are macros; DEPTH is K."
)


def packing(shape: Shape) -> Packing:
    return Packing(shape["BITS"], shape["K"], shape["STRIPS"])


def reference(x: np.ndarray, w: np.ndarray, **given: Any) -> None:
    linear.reference(x, packing(given).unpack(w).astype(x.dtype, copy=False), **given)


def inputs(shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """The groups differ in size, so a kernel that takes a neighbour's scale is far off."""
    arrays = linear.inputs(shape, real, generator)
    sizes = generator.uniform(0.25, 1.5, (shape["N"], blocks_for(shape["K"], GROUP)))
    return arrays | {"w": packing(shape).pack(arrays["w"] * sizes.repeat(GROUP, axis=1)[:, : shape["K"]])}


def least_bytes(shape: Shape, real: int) -> int:
    return linear.least_bytes(shape, real) + shape["N"] * (packing(shape).row_bytes - real * shape["K"])


def one_warp_per_output(call: Call) -> None:
    grid = blocks_for(call.N, call.WARPS), call.M
    call.launch("matvec", grid, (32, call.WARPS), call.y, call.x, call.w, call.bias, call.N)


def _whole_groups(shape: Shape) -> str | None:
    is_whole_groups = shape["STRIPS"] == 1 or shape["K"] % (GROUP * shape["STRIPS"]) == 0
    return None if is_whole_groups else f"K must be a multiple of {GROUP} STRIPS, unless there is one strip"


def _real_shapes() -> dict[str, Shape]:
    """A model cuts the rows of the MLP's second matrix into four, and keeps 8 bits in the head."""
    shapes: dict[str, Shape] = {}
    for rows, batch in (1, ""), (32, ", batch 32"):
        plain = linear.real_shapes(rows)
        plain["down"] = {**plain["down"], "STRIPS": 4}
        shapes |= {name + batch: plain[name] for name in (("up", "down", "head") if rows == 1 else ("up",))}
        shapes[f"up, int4{batch}"] = {**plain["up"], "BITS": 4}
    return shapes


_Y, _X, _, _BIAS = _FLOAT["arrays"]
_OWN_FIELDS: dict[str, Any] = {
    "formula": "y[m][n] = bias[n] + the sum over k of x[m][k] * (weight k of row n of w)",
    "options": {
        **_FLOAT["options"],
        "BITS": Option(8, "8 or 4", lambda value: is_whole(value, 1) and value in BITS.values(), _MEANING),
        "STRIPS": Option(1, "a whole number of 1 or more", lambda value: is_whole(value, 1)),
    },
    "valid": _whole_groups,
    "arrays": [_Y, _X, ArraySpec("w", "in", f"N, {_ROW_BYTES}", "uint8"), _BIAS],
    "reference": reference,
    "inputs": inputs,
    "defines": lambda shape: {**linear.defines(shape), **packing(shape).defines},
    "least_bytes": least_bytes,
}

QUANTIZED_MATVEC = Op(
    name="quantized_matvec",
    summary="The same product as matvec, with weights of 8 or 4 bits.",
    **(_FLOAT | _OWN_FIELDS),
    teaching_shape={"M": 1, "N": 64, "K": 1024},
    awkward_shapes=[
        {"M": 1, "N": 65, "K": 8},
        {"M": 17, "N": 21, "K": 104, "BITS": 4, "epilogue": "gelu", "data": "outliers"},
        {"M": 3, "N": 7, "K": 640, "STRIPS": 4, "epilogue": "residual"},
    ],
    large_shapes=[
        {"M": 2, "N": 8, "K": 6400, "BITS": 4, "STRIPS": 4, "epilogue": "residual"},
        {"M": 1, "N": 50304, "K": 8, "logits": True},
        {"M": 64, "N": 8, "K": 8},
    ],
    real_shapes=_real_shapes(),
    cold=True,
    variants=[
        Variant(
            name="naive",
            idea="A lane loads one code at a time, with its scale, and converts it with a cast.",
            parameters={"WARPS": (4, 2, 8)},
            alignment=16,
            fuses=True,
            launch=one_warp_per_output,
        ),
        Variant(
            name="vector",
            idea="A lane loads 16 bytes of codes at once, and applies their scale once, to their sum.",
            parent="naive",
            parameters={"WARPS": (4, 2, 8)},
            constraints=(multiple_of("K", 8),),
            alignment=16,
            fuses=True,
            launch=one_warp_per_output,
        ),
        Variant(
            name="spliced",
            idea="Convert with no cast: put a code into the low bits of a float that is 2^23, and subtract that.",
            parent="vector",
            parameters={"WARPS": (4, 2, 8)},
            constraints=(multiple_of("K", 8),),
            alignment=16,
            fuses=True,
            launch=one_warp_per_output,
        ),
        Variant(
            name="batched",
            idea="Splice two codes at a time into a pair of halves, which tensor cores multiply by up to 64 rows.",
            parent="spliced",
            parameters={"WARPS": (8, 4, 12), "COLUMN_TILES": (2, 1, 4)},
            precisions=("float16",),
            constraints=(multiple_of("K", 8),),
            alignment=16,
            suits=lambda shape, device: device.has_tensor_cores and shape["M"] > 1,
            fuses=True,
            launch=warps_split_the_sum,
        ),
    ],
    fastest=("batched", "spliced", "naive"),
)
