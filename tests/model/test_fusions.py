"""The passes that wgmma's epilogues absorb: when they do, and on Hopper that the results are those of `cpu`."""

import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.forward import KVCache, Pass, StoredLogits
from gpt2lab.model.model import Model
from gpt2lab.model.prefill import DeviceLogits
from gpt2lab.model.settings import Settings
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.runtime.detection import gpu, open_device
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.shapes import ShapeDevice

SMALL = gpt2lab.Config(layers=2, heads=2, width=128, context=1024, vocabulary=1001)


@pytest.fixture(scope="module")
def on_cpu():
    return gpt2lab.random_model(SMALL, device="cpu")


@pytest.fixture
def hopper():
    if reason := why_not_on(gpt2lab.variant("matmul", "wgmma"), gpu()):
        pytest.skip(reason)
    return gpu()


def moved(model, device):
    return Model(Weights(model.checkpoint, device), Settings("float16")).using(matmul="wgmma")


def random_ids(*shape):
    return np.random.default_rng(0).integers(SMALL.vocabulary, size=shape, dtype=np.int32)


def kernels_of(model):
    """Of a prompt that fills a cache, and of both kinds of head."""
    work, ids = Pass(model.weights, model.planner), random_ids(1, 70)
    x = work.layers(ids, np.zeros(1, np.int32), 70, KVCache(model.weights, model.planner.precision, 1, 80))
    normed = work.norm("final_norm", x)
    work.stored_logits(normed)
    work.scores(normed, ids[0], with_gaps=True)
    launches = [step.launch for step in work.program.steps]
    assert all(launch.cooperative == (launch.kernel.name == "residual_and_norm") for launch in launches)
    return [launch.kernel for launch in launches]


@pytest.mark.parametrize(
    ("settings", "separate"),
    [
        ({}, {}),
        ({"layernorm": "warp"}, {"layernorm": 5}),
        ({"store_kv": "naive"}, {"store_kv": 2}),
        ({"classifier": "block"}, {"classifier": 1}),
        ({"fuse": False}, {"layernorm": 5, "store_kv": 2, "classifier": 1}),
    ],
    ids=str,
)
def test_an_op_is_absorbed_unless_a_variant_was_chosen_for_it(on_cpu, settings, separate):
    kernels = kernels_of(moved(on_cpu, ShapeDevice("sm_90a", compiles=True)).using(attention="naive", **settings))
    absorbed = {"layernorm": 2, "store_kv": 0, "classifier": 0}  # the first LayerNorm and the last remain
    names = [kernel.name for kernel in kernels]
    assert {op: names.count(op) for op in absorbed} == absorbed | separate
    assert not any("(C75" in kernel.log for kernel in kernels)  # ptxas's notes of wgmmas that it had to serialize


def test_centred_logits_get_their_offsets_back(kernel_device):
    device = open_device(kernel_device)
    padded = device.upload(-np.arange(16, dtype=np.float16).reshape(2, 8))
    offsets = device.upload(np.array([[100, 200], [300, 400]], np.float32))
    logits = DeviceLogits(device, StoredLogits(padded, offsets, 4), (1, 2, 5), FLOAT16, 2).numpy()
    assert logits.dtype == np.float32
    assert logits.tolist() == [[[100, 99, 98, 97, 296], [192, 191, 190, 189, 388]]]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1), (1, 17), (1, 128), (1, 1000), (5, 1023)], ids=str)
def test_logits_and_losses_are_right_for_any_length(on_cpu, hopper, shape):
    model, ids = moved(on_cpu, hopper), random_ids(*shape)
    np.testing.assert_allclose(model.logits(ids), on_cpu.logits(ids), atol=3e-2, rtol=0)
    got, wanted = ([score.logprobs for score in each.score(ids)] for each in (model, on_cpu))
    np.testing.assert_allclose(got, wanted, atol=3e-2, rtol=0)


@pytest.mark.gpu
def test_rows_that_are_far_below_zero_keep_their_digits(on_cpu, hopper):
    """As GPT-2's are. Plain float16 would be off by up to 1/8 here, and a padding column would win its tile."""
    checkpoint = on_cpu.checkpoint
    tensors = {name: tensor.copy() for name, tensor in checkpoint.tensors.items()}
    tensors["wte"][:, 0], tensors["final_norm.gain"][0], tensors["final_norm.bias"][0] = 1, 0, -300
    expected = Model(Weights(dataclasses.replace(checkpoint, tensors=tensors), Device()), Settings("float32"))
    ids = random_ids(1, 128)
    assert expected.logits(ids).max() < -256
    np.testing.assert_allclose(moved(expected, hopper).logits(ids), expected.logits(ids), atol=3e-2, rtol=0)


@pytest.mark.gpu
def test_the_epilogue_fills_the_cache_as_store_kv_does(on_cpu, hopper):
    caches = []
    for settings in {}, {"store_kv": "naive"}:
        model = moved(on_cpu, hopper).using(**settings)
        work, cache = Pass(model.weights, model.planner), KVCache(model.weights, model.planner.precision, 3, 50)
        for array in cache.keys, cache.values:
            hopper.fill_bytes(array, 0)
        work.layers(hopper.upload(random_ids(3, 50)), hopper.upload(np.zeros(3, np.int32)), 37, cache)
        work.program.run()
        caches.append([hopper.download(cache.keys), hopper.download(cache.values)])
    assert np.any(caches[0])
    np.testing.assert_array_equal(*caches)


@pytest.mark.gpu
def test_a_graph_runs_again_only_when_its_result_has_been_dropped(on_cpu):
    model, ids = gpt2lab.random_model(SMALL, device="cuda"), random_ids(6, 70)
    held = [model.forward(row) for row in ids[:4]]
    del held[0]
    held += [model.forward(row) for row in ids[4:]]
    np.testing.assert_allclose([each.numpy() for each in held], on_cpu.logits(ids[1:]), atol=3e-2, rtol=0)
