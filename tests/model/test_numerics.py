"""Models that float16 or a hasty LayerNorm would get wrong, and models with the exact GELU."""

import dataclasses
import math

import numpy as np
import pytest

import gpt2lab
from gpt2lab.checkpoints.checkpoint import random_checkpoint
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.model import Model
from gpt2lab.model.settings import Settings
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.gelu import exact_gelu
from gpt2lab.runtime.detection import open_device

CONFIG = gpt2lab.Config(layers=2, heads=2, width=32, context=96, vocabulary=203)
EXACT = dataclasses.replace(CONFIG, exact_gelu=True)
DECODERS = ["recompute", "cached", "graph", "megakernel"]
SPIKE = 5  # the one position at which the models below overflow
OVERFLOW = 'overflow float16.*precision="float32"'


def edited(device, edit, config=CONFIG, **settings):
    checkpoint = random_checkpoint(config, 0)
    tensors = {name: tensor.copy() for name, tensor in checkpoint.tensors.items()}
    edit(tensors)
    weights = Weights(dataclasses.replace(checkpoint, tensors=tensors), open_device(device))
    if device == "cpu" and settings.get("decoder") == "megakernel":
        pytest.skip("the megakernel is a kernel")
    return Model(weights, Settings("float16")).using(**settings)


def spike(tensors, norm):
    """Column 0 of a LayerNorm's output is above 500 at SPIKE, and below 10 elsewhere. Nothing else reads it."""
    for name, tensor in tensors.items():
        if name.endswith(("proj.weight", "proj.bias", "down.weight", "down.bias")):
            tensor[0] = 0
        if name.endswith(("qkv.weight", "up.weight", "wte", "wpe")):
            tensor[:, 0] = 0
    tensors["wpe"][:, 1], tensors["wpe"][:, 2] = 100, -100
    tensors["wpe"][SPIKE, 0] = 1000
    tensors[f"{norm}.gain"][0], tensors[f"{norm}.bias"][0] = 100, 0


def last_mlp_overflows(tensors):
    """After the last keys and values are made, so the cache keeps no trace, and the next token is finite again."""
    spike(tensors, "1.norm2")
    tensors["1.up.weight"][0, 0] = 1000


def a_key_overflows(tensors):
    """Every query is slightly negative there, so the infinite key scores minus infinity, as if it were masked."""
    spike(tensors, "1.norm1")
    tensors["1.qkv.weight"][CONFIG.width, 0] = 1000
    tensors["1.qkv.weight"][0], tensors["1.qkv.bias"][0] = 0, -1e-6


def decoder_of(model, prompts, **sampling):
    rows = [np.array(prompt, np.int32) for prompt in prompts]
    return start_decoder(model.weights, model.planner, rows, 12, **sampling)


@pytest.mark.parametrize("edit", [last_mlp_overflows, a_key_overflows])
@pytest.mark.parametrize("length", [8, 70])
def test_an_overflow_at_one_token_stops_logits_and_perplexity(device, edit, length):
    model, ids = edited(device, edit), list(range(length))
    for call in model.logits, model.perplexity, lambda ids: model.forward(ids).numpy():
        with pytest.raises(gpt2lab.LabError, match=OVERFLOW):
            call(ids)
    assert np.isfinite(model.logits(ids[:SPIKE])).all()
    assert np.isfinite(edited("cpu", edit, precision="float32").logits(ids)).all()


@pytest.mark.parametrize("edit", [last_mlp_overflows, a_key_overflows])
@pytest.mark.parametrize("decoder", DECODERS)
def test_an_overflow_at_a_later_token_stops_every_decoder(device, decoder, edit):
    model = edited(device, edit, decoder=decoder)
    assert len(model.generate([1, 2, 3, 4], 2, 0).tokens) == 2
    with pytest.raises(gpt2lab.LabError, match=OVERFLOW):
        model.generate([1, 2, 3, 4], 5, 0)


def test_a_stream_gives_the_tokens_before_an_overflow(device):
    stream = edited(device, last_mlp_overflows).stream([1, 2, 3, 4], 5, seed=0)
    with pytest.raises(gpt2lab.LabError, match=OVERFLOW):
        list(stream)
    assert len(stream.result.tokens) == 2


def test_a_row_that_has_ended_may_overflow(device):
    model = edited(device, last_mlp_overflows)
    short, other = [1, 2, 3, 4], [7] * 7
    ending = model.generate(short, 1, 1e4, seed=0).tokens
    checkpoint = dataclasses.replace(model.checkpoint, end_tokens=frozenset(ending))
    model = Model(Weights(checkpoint, model.weights.device), model.settings)
    results = model.generate([short, other], 5, 1e4, seed=0)
    assert [(each.finish_reason, len(each.tokens)) for each in results] == [("eos", 0), ("length", 5)]


ARGMAX = gpt2lab.variant("sample", "argmax")
CARELESS = ARGMAX.replace(
    name="careless",
    source="""
extern "C" __global__ void sample(int* tokens, int* positions, const float* logits, int S, int V, int P) {
  if (threadIdx.x > 0 || positions[blockIdx.x] + 1 >= S) return;
  int best = -1000000;
  float highest = -1e30f;
  for (int v = 0; v < V; ++v) {
    if (logits[blockIdx.x * P + v] > highest) highest = logits[blockIdx.x * P + v], best = v;
  }
  tokens[blockIdx.x * S + ++positions[blockIdx.x]] = best;
}""",
)
CUTS = {"temperature": 1.0, "top_k": 9, "top_p": 0.7}


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({"sample": "argmax"}, {}),
        ({"sample": CARELESS}, {}),
        ({"sample": "spread"}, {"temperature": 1.0}),
        ({"sample": "threshold"}, CUTS),
        ({"sample": "rejection"}, CUTS),
        ({"decoder": "megakernel"}, CUTS),
    ],
    ids=str,
)
def test_an_overflow_within_a_run_ends_its_row_alone(kernel_device, settings, sampling):
    decoder = decoder_of(edited(kernel_device, last_mlp_overflows, **settings), [[1] * 4, [2] * 7], **sampling)
    assert decoder.start(4).reports()["count"].tolist() == [2, 4]
    assert decoder.slots.device.download(decoder.slots.tokens).max() < 203


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_logit_that_is_no_number_stops_float32_too(device, temperature):
    def edit(tensors):
        tensors["wte"][100, 3] = np.nan

    model = edited(device, edit, precision="float32")
    for call in model.logits, model.perplexity, lambda ids: model.generate(ids, 1, temperature):
        with pytest.raises(gpt2lab.LabError, match=r"even in float32.*weights"):
            call([1, 2])


@pytest.mark.parametrize(("name", "added"), [("1.up.weight", -7e4), ("wte", 500)])
def test_weights_that_float16_cannot_hold_are_named(name, added):
    def edit(tensors):
        tensors[name] += added

    with pytest.raises(gpt2lab.LabError, match=f"{name}.*float32"):
        edited("cpu", edit).logits([1])


@pytest.mark.parametrize("name", ["wpe", "0.proj.bias", "1.down.bias", "0.down.weight"])
def test_a_constant_added_to_the_stream_changes_nothing(tiny, device, name):
    def edit(tensors):
        tensors[name] += 1000

    model = edited(device, edit, fuse=False)  # so that a branch passes through halves
    np.testing.assert_allclose(model.logits([1, 2, 3]), tiny.logits([1, 2, 3]), atol=3e-2, rtol=0)


@pytest.mark.parametrize("mean", [10, -1000])
@pytest.mark.parametrize("decoder", ["cached", "megakernel"])
def test_the_kernels_normalize_a_stream_whose_mean_is_large(tiny, kernel_device, decoder, mean):
    model = edited(kernel_device, lambda tensors: None, decoder=decoder)
    device, wpe = model.weights.device, model.weights.in_precision(model.planner.precision)["wpe"]
    device.write(wpe, device.download(wpe) + mean)  # after the loading, which would take it out
    running = decoder_of(model, [[5, 6]])
    ((token, _),) = running.advance(2)
    np.testing.assert_allclose(
        device.download(running.slots.logits)[0, :203], tiny.logits([5, 6, token])[-1], atol=3e-2
    )


@pytest.mark.parametrize("variant", [each for each in gpt2lab.variants() if each.op == "layernorm"], ids=repr)
def test_every_layernorm_keeps_the_digits_of_a_wide_row_with_a_large_mean(kernel_device, variant):
    verdict = gpt2lab.check(variant, kernel_device, shape={"M": 4, "C": 1600, "data": "offset"}, precision="float32")
    assert verdict, verdict.message


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 3e-6)])
def test_the_exact_gelu_agrees_with_the_standard_library(dtype, tolerance):
    x = np.append(np.linspace(-8, 8, 40_001), [-1e4, 1e4]).astype(dtype)
    expected = [value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    assert exact_gelu(x).dtype == dtype
    np.testing.assert_allclose(exact_gelu(x), expected, rtol=tolerance)


def the_forms_differ(tensors):
    """The MLP's inputs lie near -3, where the two forms are a tenth apart."""
    for layer in range(CONFIG.layers):
        tensors[f"{layer}.up.weight"] *= 0.2
        tensors[f"{layer}.up.bias"] -= 3
        tensors[f"{layer}.down.weight"] *= 300


@pytest.mark.parametrize("settings", [{}, {"gelu": "naive"}, {"fuse": False}, {"decoder": "megakernel"}], ids=str)
def test_a_model_with_the_exact_gelu_computes_it(kernel_device, settings):
    model = edited(kernel_device, the_forms_differ, EXACT, **settings)
    exact, tanh = (edited("cpu", the_forms_differ, config, precision="float32") for config in (EXACT, CONFIG))
    ids = list(range(70))
    running = decoder_of(model, [[5, 6]])
    ((token, _),) = running.advance(2)
    step = model.weights.device.download(running.slots.logits)[:, :203]
    for got, row in (model.logits(ids), ids), (step, [5, 6, token]):
        errors = [np.linalg.norm(got - each.logits(row)[-len(got) :]) for each in (exact, tanh)]
        assert 5 * errors[0] < errors[1]


def exact_shape(variant):
    return {"N": 1000, "exact": True} if variant.op == "gelu" else {"M": 5, "N": 72, "K": 40, "epilogue": "exact_gelu"}


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(each, marks=[pytest.mark.slow] if each.name == "cutlass" else [])
        for each in gpt2lab.variants()
        if each.fuses or each.op == "gelu"
    ],
    ids=repr,
)
def test_every_kernel_with_a_gelu_has_the_exact_form(kernel_device, variant):
    if reason := why_not_on(variant, open_device(kernel_device)):
        pytest.skip(reason)
    for precision in variant.precisions:
        verdict = gpt2lab.check(variant, kernel_device, shape=exact_shape(variant), precision=precision)
        assert verdict, verdict.message


@pytest.mark.parametrize(
    ("op", "name"), [("gelu", "naive"), ("matvec", "warp"), pytest.param("matmul", "mma", marks=pytest.mark.slow)]
)
def test_an_own_kernel_with_only_the_tanh_form_is_never_used_for_the_exact_form(tiny, kernel_device, op, name):
    shipped = gpt2lab.variant(op, name)
    tanh_only = shipped.replace(name="mine", source="#undef EXACT_GELU\n" + shipped.source)
    assert not gpt2lab.check(tanh_only, "emulator", shape=exact_shape(shipped))

    usual, exact = (gpt2lab.random_model(config, device=kernel_device) for config in (CONFIG, EXACT))
    np.testing.assert_allclose(usual.using(**{op: tanh_only}).logits([1, 2]), tiny.logits([1, 2]), atol=3e-2)
    own = exact.using(**{op: tanh_only})
    if op == "gelu":
        with pytest.raises(gpt2lab.LabError, match=r"exact GELU, and gelu/mine.*EXACT_GELU"):
            own.logits([1, 2])
    else:  # a product leaves the GELU to a shipped kernel
        assert "gelu" in {**own.plan.prefill, **own.plan.decode} and "gelu" not in str(exact.plan)
        np.testing.assert_allclose(own.logits([1, 2]), exact.logits([1, 2]), atol=3e-2)
    both = shipped.replace(name="mine", source=shipped.source + "// mine\n")
    np.testing.assert_array_equal(*(exact.using(**{op: each}).logits([1, 2]) for each in (both, shipped)))
