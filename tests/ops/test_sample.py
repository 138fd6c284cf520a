import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.kernel.check import checking_device
from gpt2lab.ops.call import add_op
from gpt2lab.ops.sample import SAMPLE
from gpt2lab.runtime.program import Program

B, V = 4, 2100


def tokens_of(name, device_name, logits, **options):
    """The token that a variant, or with no name the reference, chooses for each row."""
    shape = SAMPLE.shape({"B": B, "S": 2, "V": V, "P": V, **options})
    arrays = {"tokens": np.zeros((B, 2), np.int32), "positions": np.zeros(B, np.int32), "logits": logits}
    if name is None:
        SAMPLE.reference(**arrays, **shape)
        return arrays["tokens"][:, 1].tolist()
    device = checking_device(device_name)
    arrays = {key: device.upload(array) for key, array in arrays.items()}
    program = Program(device)
    add_op(program, SAMPLE, gpt2lab.variant("sample", name), "float32", arrays, shape)
    program.run()
    return device.download(arrays["tokens"])[:, 1].tolist()


def rows(kind):
    logits = 3 * np.random.default_rng(1).standard_normal((B, V), np.float32)
    if kind == "ties":
        return logits.round() - 90
    if kind == "one thread has the best":
        logits[:, 7::1024] += 20
    if kind == "banned":
        logits[:, 3:] = -np.inf
    return logits


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("rejection", "ties", {"temperature": 5.0, "top_k": 10}),
        ("rejection", "ties", {"temperature": 2.0, "top_p": 0.3}),
        ("rejection", "plain", {"temperature": 50.0, "top_p": 0.01}),  # nearly every winner is cut
        ("rejection", "plain", {"temperature": 50.0, "top_k": 1500, "top_p": 0.9}),  # more than there are threads
        ("rejection", "one thread has the best", {"temperature": 50.0, "top_k": 3}),
        ("rejection", "banned", {"temperature": 9.0, "top_k": 10}),
        ("spread", "ties", {"temperature": 0.0}),
        ("spread", "ties", {"temperature": 1e-6}),
        ("spread", "plain", {"temperature": 50.0}),
        ("spread", "banned", {"temperature": 9.0}),
    ],
)
def test_a_sampler_draws_the_very_tokens_of_the_reference(name, kind, options, kernel_device):
    logits = rows(kind)
    assert tokens_of(name, kernel_device, logits, **options) == tokens_of(None, "", logits, **options)


@pytest.mark.parametrize(("name", "cuts"), [("rejection", {"top_k": 5, "top_p": 0.5}), ("spread", {})])
def test_logits_that_are_no_numbers_still_give_a_token(name, cuts, kernel_device):
    logits = rows("plain")
    logits[0], logits[1], logits[2, 5], logits[3, 5] = np.nan, -np.inf, np.inf, np.nan
    assert all(0 <= token < V for token in tokens_of(name, kernel_device, logits, temperature=1.0, **cuts))
