"""The kernels in kernels/ are right. They are model-written in the manner of learners, good and bad.

They vary in what bounds their time, so that estimates can be held to measured times. None is tuned to an estimate.
"""

from pathlib import Path

import pytest

import gpt2lab
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import op_of

KERNELS = sorted((Path(__file__).parent / "kernels").glob("*.cu"))

# A kernel is checked at the first of its op's shapes that it takes. The later ones are for those with no edge cases.
SMALL_SHAPES = {
    "adamw": [{"N": 2503}, {"N": 2504}],
    "attention": [{"B": 2, "T": 70, "H": 2, "D": 16}, {"B": 2, "T": 128, "H": 2, "D": 64}],
    "classifier": [{"M": 5, "V": 2203, "P": 2304}],
    "decode_attention": [{"B": 3, "T": 1, "S": 70, "H": 2, "D": 64, "ragged": True}],
    "embed": [{"B": 2, "T": 33, "S": 40, "C": 104, "V": 65}],
    "gelu": [{"N": 5003}, {"N": 5000}],
    "layernorm": [{"M": 35, "C": 300}, {"M": 35, "C": 768}],
    "matmul": [{"M": 70, "N": 67, "K": 43}, {"M": 70, "N": 68, "K": 72}, {"M": 256, "N": 256, "K": 96}],
    "matvec": [{"M": 2, "N": 70, "K": 300}, {"M": 2, "N": 70, "K": 328}],
    "residual": [{"N": 5003}, {"N": 5000}],
    "softmax": [{"H": 2, "T": 70}, {"H": 1, "T": 140}],
    "store_kv": [{"B": 3, "T": 33, "S": 40, "H": 2, "D": 64}],
}


@pytest.mark.slow
@pytest.mark.parametrize("path", KERNELS, ids=lambda path: path.stem)
def test_a_kernel_is_right_at_a_small_shape_and_takes_the_first_real_one(path):
    variant = gpt2lab.load_variant(path)
    op = op_of(variant)
    assert path.stem.startswith(f"{op.name}_")
    assert not why_not_at(variant, op.shape(next(iter(op.real_shapes))))

    shape = next(shape for shape in SMALL_SHAPES[op.name] if not why_not_at(variant, op.shape(shape)))
    verdict = gpt2lab.check(variant, "emulator", shape=shape)
    assert verdict, verdict.message
