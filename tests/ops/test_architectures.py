import pytest

import gpt2lab
from gpt2lab.measure.kernel.resources import resources
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.shapes import ShapeDevice

EVERY_BUILD = [
    pytest.param(variant, precision, architecture, id=f"{variant.op}/{variant.name}-{precision}-{architecture}")
    for variant in gpt2lab.variants()
    for precision in variant.precisions
    for architecture in CARDS
    if variant.source and not why_not_on(variant, ShapeDevice(architecture, compiles=True))
]


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "precision", "architecture"), EVERY_BUILD)
def test_every_variant_fits_each_card_that_it_claims(variant, precision, architecture):
    op = op_of(variant)
    shape = next(name for name in op.real_shapes if not why_not_at(variant, op.shape(name)))
    launches = resources(variant, architecture=architecture, shape=shape, precision=precision).launches
    assert launches
    for launch in launches:
        assert launch.resident_blocks >= 1, launch
        assert "brkpt" not in launch.ptx, "a library has put a breakpoint in place of code that this card lacks"
