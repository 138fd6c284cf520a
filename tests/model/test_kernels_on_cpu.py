"""On `cpu`, any op can have a kernel, which the emulator runs on NumPy's arrays."""

import numpy as np
import pytest

from gpt2lab.model.planner import MODEL_OPS
from gpt2lab.ops.catalogue import OPS


@pytest.mark.parametrize("op", MODEL_OPS)
def test_the_model_is_the_same(tiny, op):
    able = [each for each in OPS[op].variants if each.name in OPS[op].fastest and each.min_arch <= 80]
    model, prompts = tiny.using(**{op: able[0]}), [[1, 2, 3, 4], [5, 6]]
    got, wanted = (each.generate(prompts, 2, temperature=0, logprobs=True) for each in (model, tiny))
    np.testing.assert_allclose([each.logprobs for each in got], [each.logprobs for each in wanted], atol=2e-2)
    assert model.perplexity(prompts[0]) == pytest.approx(tiny.perplexity(prompts[0]), rel=2e-2)
