import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.ops.sample import reference as sample
from gpt2lab.runtime.shapes import ShapeDevice

# Rows that do not divide among the blocks, idle workers, and three tiles of keys.
ODD = gpt2lab.Config(layers=2, heads=2, width=64, context=80, vocabulary=403)
FORMS = [
    pytest.param(("emulator", {"MOST_BLOCKS": 3}), id="emulator"),
    pytest.param(("cuda", {}), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("cuda", {"MOST_BLOCKS": 3, "PORTABLE": 1}), id="cuda-portable", marks=pytest.mark.gpu),
]
# For a test that compiles further kernels, which takes longer than running them.
DEAR_FORMS = [pytest.param(*FORMS[0].values, id="emulator", marks=pytest.mark.slow), *FORMS[1:]]
PROMPT = np.random.default_rng(0).integers(403, size=63).tolist()


def with_megakernel(device, parameters, **settings):
    model = gpt2lab.random_model(ODD, device=device).using(decoder="megakernel", **settings)
    form = MEGAKERNEL.replace(**{"KEYS": 32, **parameters})
    return model.using(decoder=form)


def decoder_of(model, prompts, new, **sampling):
    rows = [np.array(prompt, np.int32) for prompt in prompts]
    return start_decoder(model.weights, model.planner, rows, len(prompts[0]) + new, V=400, **sampling)


def last_logits(model, decoder):
    return model.weights.device.download(decoder.slots.logits)[:, :403]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mask", [{}, {"window": 20, "sinks": 3}], ids=["causal", "window"])
def test_a_run_that_enters_a_new_tile_of_keys_gives_the_logits_of_a_whole_pass(form, mask):
    model = with_megakernel(*form, **mask)
    decoder = decoder_of(model, [PROMPT], 4)
    (tokens,) = decoder.advance(4)
    expected = gpt2lab.random_model(ODD, device="cpu").using(**mask).logits(PROMPT + tokens[:-1])[-1]
    (logits,) = last_logits(model, decoder)
    assert np.linalg.norm(logits - expected) < 3e-3 * np.linalg.norm(expected)
    assert tokens[-1] == logits[:400].argmax()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0},
        {"temperature": 3.0, "top_k": 7},
        {"temperature": 1.0, "top_k": 40, "top_p": 0.3},
        {"temperature": 1e-8, "top_p": 0.0},
    ],
    ids=str,
)
def test_it_draws_the_token_that_the_reference_draws_from_its_logits(form, options):
    model = with_megakernel(*form)
    options = {"top_k": None, "top_p": 1.0, "seed": 2**64 - 1, **options}
    decoder = decoder_of(model, [[5, 6], [7]], 2, **options)
    drawn = [row[-1] for row in decoder.advance(2)]
    tokens = np.zeros((2, 4), np.int32)
    sample(tokens, np.array([2, 1]), last_logits(model, decoder), S=4, V=400, **options)
    assert drawn == [tokens[0, 3], tokens[1, 2]]


@pytest.mark.parametrize("form", DEAR_FORMS)
def test_the_logits_depend_neither_on_the_number_of_blocks_nor_on_the_length_of_the_runs(form):
    device, parameters = form
    results = []
    for blocks, runs in ((parameters.get("MOST_BLOCKS", 64), [3]), (2, [2, 1])):
        model = with_megakernel(device, {**parameters, "MOST_BLOCKS": blocks})
        decoder = decoder_of(model, [[5, 6]], 3)
        for steps in runs:
            decoder.advance(steps)
        results.append(last_logits(model, decoder))
    # The emulator's tensor cores are the host's BLAS, whose last bit can depend on a row's place in its tile.
    np.testing.assert_allclose(*results, rtol=0, atol=2e-6 if device == "emulator" else 0)


@pytest.mark.parametrize("form", DEAR_FORMS)
def test_a_stream_ends_at_the_context_with_the_tokens_of_generate(form):
    model = with_megakernel(*form)
    prompt = (PROMPT * 2)[:77]
    stream = model.stream(prompt, seed=3)
    assert len(list(stream)) == 3
    assert stream.result.finish_reason == "context"
    assert stream.result.tokens == model.generate(prompt, seed=3).tokens


@pytest.mark.parametrize("form", DEAR_FORMS[:2])
def test_a_block_that_never_sends_is_an_error_and_the_model_stays_usable(form):
    device, parameters = form
    model = with_megakernel(device, parameters)
    right = "{ qkv.send(n, y); }"
    assert right in MEGAKERNEL.source
    broken = model.decoder().replace(source=MEGAKERNEL.source.replace(right, "{ if (n) qkv.send(n, y); }"))
    with pytest.raises(gpt2lab.KernelError, match="gave up waiting" if device == "cuda" else "Deadlock"):
        model.using(decoder=broken).generate([1], 2, top_k=5)
    assert len(model.generate([1], 2).tokens) == 2


def test_settings_yield_to_it_or_conflict():
    model = gpt2lab.random_model(ODD, device="emulator")
    assert model.using("baseline", decoder="megakernel").precision == "float16"
    assert model.using(precision="float32").using(decoder="megakernel").precision == "float16"
    assert model.using(decoder="megakernel").plan.decode["matvec"] == "megakernel"
    for conflict in ({"precision": "float32"}, {"matvec": "warp"}, {"decode_attention": "naive"}):
        with pytest.raises(gpt2lab.LabError, match="conflict"):
            model.using(decoder="megakernel", **conflict)
    with pytest.raises(gpt2lab.LabError, match="emulator"):
        gpt2lab.random_model(ODD, device="cpu").using(decoder="megakernel")
    with pytest.raises(gpt2lab.LabError, match="heads of 16, 32 or 64"):
        gpt2lab.random_model(dataclasses.replace(ODD, heads=8), device="emulator").using(decoder="megakernel")


@pytest.mark.parametrize("size", ["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"])
def test_every_size_fits_every_card_from_sm_80_on(size):
    config = gpt2lab.Config.named(size)
    assert [MEGAKERNEL.why_not(config, ShapeDevice(card)) for card in ("sm_80", "sm_86", "sm_90a", "sm_120")] == [
        None
    ] * 4
    assert "sm_80" in MEGAKERNEL.why_not(config, ShapeDevice("sm_75"))


def test_its_barriers_leave_no_race_in_shared_or_global_memory():
    model = with_megakernel("emulator", {"MOST_BLOCKS": 3})
    decoder = decoder_of(model, [PROMPT], 3, temperature=1.0, top_k=300)
    decoder.advance(1)
    model.weights.device._races = True  # the prompt's kernels have tests of their own
    assert len(decoder.advance(2)[0]) == 2


@pytest.mark.gpu
def test_fastest_takes_it_for_one_row_unless_a_choice_would_be_passed_over():
    model = gpt2lab.random_model(ODD, device="cuda")
    assert (model.plan.decoder, model.plan.batch_decoder, model.plan.batch_from) == ("megakernel", "graph", 2)
    for choice in ({"matvec": "warp"}, {"layernorm": "block"}, {"fuse": False}, {"precision": "float32"}):
        assert model.using(**choice).plan.decoder == "graph"
