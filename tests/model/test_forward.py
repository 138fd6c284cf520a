"""A tiny GPT-2, end to end. `cpu` is the reference here, and test_real_gpt2.py holds `cpu` to transformers."""

import dataclasses
import math

import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.model.model import Model
from gpt2lab.model.planner import MODEL_OPS
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import why_not_on
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.kept import release

IDS = np.random.default_rng(1).integers(203, size=(2, 70))


def assert_close(got, expected, model):
    plain_float32 = model.precision == "float32" and "wmma_tf32" not in model.plan.prefill.values()
    np.testing.assert_allclose(got, expected, atol=1e-4 if plain_float32 else 3e-2, rtol=0)


@pytest.mark.parametrize("preset", ["baseline", "fastest"])
def test_both_presets_run_in_the_emulator_with_no_race(tiny, tiny_on, preset):
    usual = tiny_on("emulator").using(preset)
    model = Model(Weights(usual.checkpoint, Emulator(races=True)), usual.settings)
    assert_close(model.logits(IDS), tiny.logits(IDS), model)
    assert model.generate([1, 2, 3], 4, seed=0).tokens == tiny.generate([1, 2, 3], 4, seed=0).tokens


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "float32"},
        {"preset": "baseline", "precision": "float16"},
        {"fuse": False},
        {"window": 9, "sinks": 2},
        *({"alignment": alignment} for alignment in (4, 32, 128, 256)),
    ],
    ids=str,
)
def test_settings_leave_the_logits_right(tiny, tiny_on, device, settings):
    model = tiny_on(device).using(**settings)
    expected = tiny.using(window=settings.get("window"), sinks=settings.get("sinks"))
    assert_close(model.logits(IDS), expected.logits(IDS), model)
    assert model.generate(IDS[0, :20], 3, 0).tokens == expected.generate(IDS[0, :20], 3, 0).tokens


@pytest.mark.parametrize("variant", [each for each in gpt2lab.variants() if each.op in MODEL_OPS], ids=repr)
def test_every_variant_runs_in_the_model(tiny, tiny_on, kernel_device, variant, monkeypatch):
    base = tiny_on(kernel_device)
    device = base.weights.device
    if reason := why_not_on(variant, device):
        pytest.skip(reason)
    if variant.name == "flash_hopper":  # which needs heads of 64
        wide = dataclasses.replace(tiny.config, width=128)
        base, tiny = (gpt2lab.random_model(wide, device=each) for each in (kernel_device, "cpu"))
    labels = []
    real = gpt2lab.runtime.program.Step
    monkeypatch.setattr("gpt2lab.runtime.program.Step", lambda *given: labels.append(given[0]) or real(*given))
    model = base.using(**{variant.op: variant.name})
    tiny = tiny.using(weights=model.plan.weights)
    assert model.perplexity(IDS[0, :9]) == pytest.approx(tiny.perplexity(IDS[0, :9]), rel=1e-2)
    assert model.generate(IDS[0, :9], 2, 0).tokens == tiny.generate(IDS[0, :9], 2, 0).tokens
    assert any(label.endswith(f"{variant.op}/{variant.name}") for label in labels)


def test_a_window_changes_only_the_tokens_beyond_it(tiny):
    same = np.isclose(tiny.using(window=9).logits(IDS[0]), tiny.logits(IDS[0]), atol=1e-5).all(axis=1)
    assert same.tolist() == [True] * 10 + [False] * 60


@pytest.mark.parametrize("decoder", ["recompute", "cached", "graph", "megakernel"])
def test_every_decoder_gives_each_row_of_a_ragged_batch_its_uncached_logits(tiny, tiny_on, device, decoder):
    model = tiny_on(device)
    if decoder == "megakernel" and model.plan.decoder != decoder:
        pytest.skip("only a GPU decodes with it by default; test_megakernel.py emulates it")
    model = model.using(decoder=decoder)
    rows = [IDS[0, :1].tolist(), IDS[0, :11].tolist(), IDS[1, :4].tolist()]
    running = start_decoder(model.weights, model.using(decoder=decoder).planner, rows, 16)
    for _ in range(3):
        new_tokens = running.advance(1)
        logits = model.weights.device.download(running.slots.logits)[:, :203]
        assert_close(logits, [tiny.logits(row)[-1] for row in rows], model)
        rows = [row + new for row, new in zip(rows, new_tokens, strict=True)]


def test_a_prompt_can_go_through_the_cache_in_parts(tiny, tiny_on, device):
    model = tiny_on(device)
    weights, target = model.weights, model.weights.device
    tokens, cache = target.upload(IDS[:1, :9].astype(np.int32)), KVCache(weights, model.planner.precision, 1, 9)
    parts = []
    for start, length in (0, 5), (5, 3), (8, 1):
        work = Pass(weights, model.planner, decoding=start > 0)
        x = work.layers(tokens, target.upload(np.array([start], np.int32)), length, cache)
        logits = work.head(work.norm("final_norm", x))
        work.program.run()
        parts.append(target.download(logits)[:, :203])
    assert_close(np.concatenate(parts), tiny.logits(IDS[0, :9]), model)


def test_a_later_forward_leaves_an_earlier_result_alone(tiny, tiny_on, device):
    model = tiny_on(device)
    first, second = model.forward(IDS[0, :5]), model.forward(IDS[1, :5])
    assert first.shape == (5, 203)
    assert_close([first.numpy(), second.numpy()], tiny.logits(IDS[:, :5]), model)


def test_odd_sizes_take_the_kernels_that_allow_them(kernel_device):
    config = gpt2lab.Config(layers=1, heads=3, width=21, context=16, vocabulary=50, hidden=35)
    model = gpt2lab.random_model(config, device=kernel_device)
    assert model.plan.prefill["attention"] == "naive"
    assert_close(model.logits([1, 2, 3]), gpt2lab.random_model(config, device="cpu").logits([1, 2, 3]), model)


@pytest.mark.parametrize(("length", "stride"), [(2, None), (97, None), (500, None), (200, 40), (100, 1)])
def test_perplexity_scores_each_token_once_with_all_the_context_of_its_window(tiny, length, stride):
    ids = np.random.default_rng(2).integers(203, size=length)
    losses = {}
    for start in range(0, length, stride or 96):
        logits = tiny.logits(ids[start : start + 96]).astype(np.float64)
        for at, row in enumerate(logits[:-1], start + 1):
            losses.setdefault(at, np.log(np.exp(row).sum()) - row[ids[at]])
    assert tiny.perplexity(ids, stride) == pytest.approx(math.exp(np.mean(list(losses.values()))), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([]), "at least one token"),
        (lambda model: model.logits([203]), "203 is not a token id"),
        (lambda model: model.logits([[1, -1]]), "-1 is not a token id"),
        (lambda model: model.logits([2**40]), "not a token id"),
        (lambda model: model.logits([1.5]), "whole numbers"),
        (lambda model: model.logits([[1], [1, 2]]), "equal length"),
        (lambda model: model.logits("text"), "encode"),
        (lambda model: model.logits([1] * 97), "97 tokens.*96"),
        (lambda model: model.perplexity([1]), "at least 2 tokens"),
        (lambda model: model.perplexity([1, 2], stride=97), "stride"),
        (lambda model: model.perplexity("text"), "tokenizer"),
    ],
)
def test_bad_input_is_refused(tiny, call, message):
    with pytest.raises(gpt2lab.LabError, match=message):
        call(tiny)


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["gpt2-medium", "gpt2-large", "gpt2-xl"])
def test_the_larger_sizes_take_the_tuned_kernels(size):
    config = dataclasses.replace(gpt2lab.Config.named(size), layers=2, vocabulary=203)
    model, expected = (gpt2lab.random_model(config, device=device) for device in ("cuda", "cpu"))
    assert model.plan.prefill["attention"] in ("flash", "flash_hopper")
    assert model.plan.batch_decode["matvec"] in ("batched", "staged", "batched or staged")
    assert_close(model.logits(IDS), expected.logits(IDS), model)
    for prompts in [[1, 2]], [[1, 2], [3], [4, 5, 6]]:
        got, wanted = ([row.tokens for row in each.generate(prompts, 3, seed=0)] for each in (model, expected))
        assert got == wanted


@pytest.mark.gpu
def test_logits_past_two_billion_elements_are_right():
    import cupy

    if cupy.cuda.Device().mem_info[0] < 10e9:
        pytest.skip("needs 10 GB of free GPU memory")
    model = gpt2lab.random_model(gpt2lab.Config(layers=1, heads=1, width=64), device="cuda")
    ids = np.random.default_rng(0).integers(50257, size=(43, 1024))
    padded, offsets, width = model.forward(ids)._stored
    last = padded[-1, :50257].get().astype(np.float32)
    if offsets is not None:
        last += offsets.get()[:, -1].repeat(width)[:50257]
    assert_close(last, model.logits(ids[-1])[-1], model)


@pytest.mark.gpu
def test_running_out_of_memory_says_so_and_leaves_the_model_usable(tiny, tiny_on):
    import cupy

    model, pool = tiny_on("cuda"), cupy.get_default_memory_pool()
    release(model.weights.device)
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 20_000_000)
    try:
        with pytest.raises(gpt2lab.LabError, match=r"out of memory.*smaller batch"):
            model.forward(np.zeros((1000, 96), np.int32))
    finally:
        pool.set_limit(0)
    assert_close(model.logits(IDS), tiny.logits(IDS), model)
