"""The real weights. The tests against transformers need the `peers` extra."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.files import DATA
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.megakernel import MEGAKERNEL

PROMPT = "Alan Turing theorized that computers would one day become"
GREEDY = " the most powerful machines on the planet."  # as transformers gives it in float32
TOLERANCES = {"float32": (1e-7, 0.999), "float16": (5e-5, 0.99)}  # mean KL, top-1 agreement


@pytest.fixture(scope="module")
def on_cpu():
    return gpt2lab.load("gpt2", device="cpu")


@pytest.fixture(scope="module")
def on_gpu():
    return gpt2lab.load("gpt2", device="cuda")


@pytest.fixture(scope="module")
def text(on_cpu):
    return np.array(on_cpu.tokenizer.encode((DATA / "prose.txt").read_text(encoding="utf-8"))[:4096]).reshape(4, 1024)


@pytest.fixture(scope="module")
def peer():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").to(torch.float32).eval()
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def peer_logits(peer, text):
    import torch

    return peer(torch.tensor(text)).logits


def assert_within_tolerance(logits, expected, precision):
    torch = pytest.importorskip("torch")
    where = "cuda" if torch.cuda.is_available() else "cpu"
    got, right = (torch.as_tensor(each).reshape(-1, 50257) for each in (logits, expected))
    divergence = 0.0
    for q, p in zip(got.split(256), right.split(256), strict=True):
        q, p = (each.to(where).double().log_softmax(1) for each in (q, p))
        divergence += (p.exp() * (p - q)).sum().item() / len(got)
    agreement = (got.argmax(1) == right.argmax(1)).double().mean().item()
    print(f"mean KL {divergence:.1e}, top-1 agreement {agreement:.2%}")
    assert divergence <= TOLERANCES[precision][0]
    assert agreement >= TOLERANCES[precision][1]


def test_greedy_text_on_cpu(on_cpu):
    assert on_cpu.generate(PROMPT, 8, temperature=0).text == GREEDY


@pytest.mark.slow
def test_distilgpt2_gives_the_greedy_text_of_transformers():
    model = gpt2lab.load("distilgpt2", device="cpu")
    assert model.generate("The kettle is", 10, temperature=0).text == " a very simple kettle that is easy to use."


@pytest.mark.slow
def test_greedy_text_through_the_real_kernels_in_the_emulator():
    assert gpt2lab.load("gpt2", device="emulator").generate(PROMPT, 3, temperature=0).text == " the most powerful"


@pytest.mark.parametrize("prompt", [PROMPT, "The kettle is", "猫"])
def test_greedy_tokens_on_cpu_are_those_of_transformers(on_cpu, peer, prompt):
    import torch

    ids = on_cpu.tokenizer.encode(prompt)
    expected = peer.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=30, pad_token_id=50256)
    assert on_cpu.generate(prompt, 30, temperature=0).tokens == expected[0, len(ids) :].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"preset": "baseline"}, {"preset": "fastest"}, {"precision": "float32"}, {"fuse": False}], ids=str
)
def test_logits_meet_the_tolerances(on_gpu, text, peer_logits, settings):
    model = on_gpu.using(**settings)
    assert_within_tolerance(model.logits(text), peer_logits, model.precision)
    assert model.generate(PROMPT, 8, temperature=0).text == GREEDY


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "decoder", "batch"),
    [
        ("fastest", "recompute", 1),
        ("fastest", "cached", 1),
        ("fastest", "graph", 1),
        ("fastest", "graph", 4),
        ("fastest", "megakernel", 1),
        ("fastest", "megakernel", 2),
        ("fastest", "megakernel", 13),
        ("baseline", "cached", 1),
        ("baseline", "graph", 4),
    ],
)
def test_every_decoder_agrees_with_the_uncached_logits(on_gpu, text, preset, decoder, batch):
    if decoder == "megakernel" and (reason := MEGAKERNEL.why_not(on_gpu.config, on_gpu.weights.device)):
        pytest.skip(reason)
    assert_steps_agree(on_gpu.using(preset, decoder=decoder), text, batch)


@pytest.mark.gpu
@pytest.mark.slow
def test_gpt2_medium_meets_the_tolerances(text):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peer = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2-medium").to("cuda", torch.float32)
    model = gpt2lab.load("gpt2-medium", device="cuda")
    with torch.no_grad():
        assert_within_tolerance(model.logits(text), peer.eval()(torch.tensor(text).cuda()).logits.cpu(), "float16")
    for batch in 1, 8, 17:
        assert_steps_agree(model, text, batch)


def assert_steps_agree(model, text, batch, steps=128):
    prompts = [text[row % 4, : 450 - 25 * row] for row in range(batch)]
    running = start_decoder(model.weights, model.planner, prompts, 450 + steps, temperature=1.0)
    logits = [running.advance(1) and running.slots.logits.get()[:, :50257] for _ in range(steps)]
    uncached = model.using(precision="float32", decoder=None).logits(running.slots.tokens.get())
    expected = [uncached[row, len(prompt) - 1 :][:steps] for row, prompt in enumerate(prompts)]
    assert_within_tolerance(np.stack(logits, axis=1), np.stack(expected), model.precision)


@pytest.mark.parametrize("penalty", [1.3, 0.8])
def test_the_repetition_penalty_is_that_of_transformers(on_cpu, peer, penalty):
    import torch

    ids, options = on_cpu.tokenizer.encode(PROMPT), {"max_new_tokens": 20, "repetition_penalty": penalty}
    expected = peer.generate(torch.tensor([ids]), do_sample=False, pad_token_id=50256, **options)
    assert on_cpu.generate(ids, temperature=0, **options).tokens == expected[0, len(ids) :].tolist()


@pytest.mark.gpu
def test_a_ragged_batch_has_the_logprobs_of_a_whole_pass(on_gpu, text):
    """Its rows end one by one, so it moves rows, and passes through every size of step down to the megakernel's."""
    prompts = [text[row % 4, 7 * row :][: 5 + 5 * row] for row in range(70)]
    results = on_gpu.generate(prompts, 60, seed=0, stop=".", logprobs=True)
    assert len({len(result.tokens) for result in results}) > 15
    texts = [result.tokens for result in results]
    for result, score in zip(results, on_gpu.using(precision="float32").score(texts, prompts), strict=True):
        np.testing.assert_allclose(result.logprobs, score.logprobs, atol=0.06)


@pytest.mark.gpu
def test_perplexity_is_that_of_transformers(on_gpu, text, peer_logits):
    import torch

    loss = torch.nn.functional.cross_entropy(peer_logits[:, :-1].flatten(0, 1), torch.tensor(text[:, 1:]).flatten())
    assert on_gpu.perplexity(text.reshape(-1)) == pytest.approx(loss.exp().item(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "most"), [("int8", 7e-4), ("int4", 0.06)])
def test_quantized_weights_stay_near_the_exact_ones(on_cpu, weights, most):
    assert 0 < gpt2lab.compare(on_cpu, on_cpu.using(weights=weights, precision="float16")).mean_kl < most


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 5, 20, 70])
@pytest.mark.parametrize(("weights", "most"), [("int8", 1.5e-3), ("int4", 0.1)])
def test_quantized_kernels_agree_with_a_whole_pass_in_float32(on_gpu, text, weights, most, batch):
    """The batches take the two megakernels, the graph with quantized_matvec, and a matmul on converted weights."""
    model = on_gpu.using(weights=weights)
    assert gpt2lab.compare(on_gpu, model).mean_kl < most
    prompts = [text[row % 4, row:][: 90 + row] for row in range(batch)]
    results = model.generate(prompts, 40, seed=0, ignore_eos=True, logprobs=True)
    scores = model.using(precision="float32").score([result.tokens for result in results], prompts)
    np.testing.assert_allclose([each.logprobs for each in results], [each.logprobs for each in scores], atol=0.1)
