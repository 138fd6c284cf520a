"""A precision: how weights are stored, the type of activations, and the error that a kernel is allowed."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Precision:
    """Sums, statistics, the residual stream and the logits are float32 in every precision."""

    name: str  # what users call it
    weights: np.dtype  # of the matrices. Vectors are small, and stay float32
    activations: np.dtype  # between ops, and in the KV cache
    c_type: str  # of the activations: `Real` in a kernel
    tolerance: float  # the most relative L2 error of a kernel. A single element may have ten times as much


FLOAT32 = Precision("float32", np.dtype(np.float32), np.dtype(np.float32), "float", 1e-5)
FLOAT16 = Precision("float16", np.dtype(np.float16), np.dtype(np.float16), "half", 2e-3)
PRECISIONS = {precision.name: precision for precision in (FLOAT32, FLOAT16)}
