"""A user's own kernel in a model: it may lack what the shipped ones have."""

from functools import lru_cache

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab.ops._call import add_op
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._device import Device
from gpt2lab.runtime._program import Program


def is_own(variant: Variant) -> bool:
    """Whether its code is none of its op's shipped kernels."""
    return all(variant.source != shipped.source for shipped in OPS[variant.op].variants)


@lru_cache(maxsize=32)
def require_exact_gelu(variant: Variant, device: Device, precision: str, N: int, K: int) -> None:
    """Run a gelu kernel, or a product's epilogue, on a few rows of the MLP's shape. Raise unless it is exact."""
    op, fused = OPS[variant.op], variant.op != "gelu"
    rows = max(1, 1024 // N)
    sizes = {"M": rows, "N": N, "K": K} if fused else {"N": rows * N}
    shape = op.shape({**sizes, "epilogue": "exact_gelu"} if fused else {**sizes, "exact": True})
    given = op.arguments(op.shape(sizes), np.dtype(precision), np.random.default_rng(0))  # ordinary, of both signs

    program, arrays = Program(device), {name: device.upload(array) for name, array in given.items()}
    add_op(program, op, variant, precision, arrays, shape)
    program.run()
    expected = {name: array.astype(np.float64) for name, array in given.items()}
    op.reference(**expected, **shape)
    if not np.allclose(device.download(arrays["y"]), expected["y"], rtol=5e-3, atol=1.5e-4):  # tanh is off by 4.7e-4
        raise LabError(
            f"This model has the exact GELU, and {op.name}/{variant.name} does not compute it. Under `#if EXACT_GELU`, "
            f"compute 0.5 x (1 + erf(x / sqrt(2))), as fast_gelu in common/gelu.cuh does, "
            f"or {'use fuse=False' if fused else 'choose another variant'}."
        )
