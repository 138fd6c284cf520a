import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import precision_for
from gpt2lab.measure.kernel.check import checking_device
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of


def builds():
    for variant in gpt2lab.variants():
        for precision in variant.precisions:
            name, second = f"{variant.op}/{variant.name}-{precision}", precision != precision_for(variant, None)
            yield pytest.param(variant, precision, "cuda", id=f"cuda-{name}", marks=pytest.mark.gpu)
            yield pytest.param(variant, precision, "emulator", id=f"emulator-{name}", marks=[pytest.mark.slow] * second)


@pytest.mark.parametrize(("variant", "precision", "device"), list(builds()))
def test_every_variant_passes_its_check(variant, precision, device):
    if reason := why_not_on(variant, checking_device(device, variant)):
        pytest.skip(reason)
    result = gpt2lab.check(variant, device, precision=precision)
    assert result.passed, result.message
    assert result.cases >= 2


@pytest.mark.parametrize("variant", [each for each in gpt2lab.variants() if len(each.precisions) > 1], ids=repr)
def test_a_variant_of_both_precisions_passes_the_awkward_shapes_in_float32(variant):
    if reason := why_not_on(variant, checking_device("emulator")):
        pytest.skip(reason)
    op = op_of(variant)
    for shape in map(op.shape, op.awkward_shapes):
        if not why_not_at(variant, shape):
            result = gpt2lab.check(variant, "emulator", shape=shape, precision="float32")
            assert result.passed, result.message


@pytest.mark.parametrize("variant", gpt2lab.variants(), ids=repr)
def test_a_parent_comes_earlier_on_the_same_ladder(variant):
    ladder = [each.name for each in gpt2lab.variants(variant.op)]
    assert variant.parent is None or variant.parent in ladder[: ladder.index(variant.name)]
