import numpy as np
import pytest

import gpt2lab
from gpt2lab import Config, LabError, views
from gpt2lab.model.forward import KVCache
from gpt2lab.ops.variant import FLOAT32
from gpt2lab.views.figures.kv_cache import cache_use

SMALL = Config(layers=2, heads=2, width=32, context=16, vocabulary=100)


def test_the_bytes_are_those_of_the_real_cache_and_weights():
    weights = gpt2lab.random_model(SMALL, device="cpu").weights
    use = cache_use(SMALL, "float32", batch=3, step=5)
    cache = KVCache(weights, FLOAT32, 3, use.capacity)
    assert use.reserved_bytes == sum(array.nbytes for layer in cache.layers for array in layer.values())
    names = ["head", *(f"{layer}.{name}" for layer in range(2) for name in ("qkv", "proj", "up", "down"))]
    assert use.weight_bytes == sum(weights.in_precision(FLOAT32)[f"{name}.weight"].nbytes for name in names)


def test_every_control_redraws():
    box = views.cache_filling()
    row, canvas = box.children
    controls = {control.description: control for control in row.children}
    controls["Batch"].value = 1
    assert len(canvas.figure.data[0].x) == 1
    controls["Step"].value = 512
    assert box.use.filled_bytes(512) == box.use.reserved_bytes
    assert "holds 24 of its 24 MB" in canvas.figure.layout.title.text
    controls["Precision"].value = "float32"
    assert "holds 47 of its 47 MB" in canvas.figure.layout.title.text
    controls["Model"].value = "gpt2-xl"
    assert "614,400 bytes" in canvas.figure.layout.title.subtitle.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("decoder", ["recompute", "cached", "graph"])
def test_decode_logits_are_those_of_a_whole_pass(device, decoder):
    model = gpt2lab.random_model(SMALL, device=device).using(precision="float32", decoder=decoder)
    prompt = [5, 17, 3]
    stepwise = views.decode_logits(model, prompt, steps=4)
    new = stepwise.argmax(axis=1).tolist()
    assert new == list(model.generate(prompt, max_new_tokens=4, temperature=0, ignore_eos=True).tokens)
    np.testing.assert_allclose(stepwise, model.logits(prompt + new)[2:-1], atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "steps", "words"), [([], 1, "empty"), ([1], 0, "steps"), ([1], 16, "context"), ("Hi", 1, "tokenizer")]
)
def test_decode_logits_refuses(prompt, steps, words):
    with pytest.raises(LabError, match=words):
        views.decode_logits(gpt2lab.random_model(SMALL, device="cpu"), prompt, steps=steps)
