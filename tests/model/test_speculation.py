import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.checkpoints.tokenizer import BYTE_OF_CHARACTER, AddedToken, SavedTokenizer, Tokenizer
from gpt2lab.errors import LaunchRefusedError
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.model import Model
from gpt2lab.model.settings import Settings
from gpt2lab.model.speculation.rounds import Rounds
from gpt2lab.model.speculation.tuner import Tuner, tokens_a_round
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.emulated import Emulator

BIG = gpt2lab.Config(layers=2, heads=2, width=32, context=96, vocabulary=256)
SMALL = dataclasses.replace(BIG, layers=1, width=16)
PROMPT = [5, 9, 200, 31]
SAMPLINGS = [
    {},
    {"temperature": 0},
    {"temperature": 2, "top_k": 40},
    {"temperature": 1.5, "top_p": 0.9, "logprobs": True},
    {"temperature": 1, "repetition_penalty": 3, "logprobs": True},
]


class Replaying(Device):
    """As on a GPU, slots are kept from call to call, and many rounds are started at once."""

    has_graphs = True


def byte_tokenizer(shift=0):
    """The byte 0 gives its place to the end of text."""
    vocabulary = {chr(letter): (byte + shift) % 256 for letter, byte in BYTE_OF_CHARACTER.items() if byte}
    return Tokenizer(SavedTokenizer(vocabulary, [], {"<|endoftext|>": AddedToken(shift)}, False, False), shift, False)


def made(config, device, seed=0, precision="float32", tokenizer=None, **tensors):
    checkpoint = gpt2lab.random_model(config, seed, "cpu").checkpoint
    checkpoint = dataclasses.replace(checkpoint, tokenizer=tokenizer, tensors={**checkpoint.tensors, **tensors})
    return Model(Weights(checkpoint, device), Settings(precision))


@pytest.fixture(params=[Device, Replaying])
def pair(request):
    device = request.param()
    return made(BIG, device, tokenizer=byte_tokenizer()), made(SMALL, device, 1)


def assert_same(drafted, plain, *arguments, **options):
    got, wanted = (each.generate(*arguments, **options) for each in (drafted, plain))
    assert (got.tokens, got.text, got.finish_reason) == (wanted.tokens, wanted.text, wanted.finish_reason)
    assert got.logprobs == (wanted.logprobs and pytest.approx(wanted.logprobs, abs=1e-2))
    assert len(got.proposals) == len(got.token_seconds) == len(got.tokens)
    return got


@pytest.mark.parametrize("pair", [Replaying, pytest.param(Device, marks=pytest.mark.slow)], indirect=True)
def test_the_text_is_the_models_own_for_100_seeds(pair):
    model, draft = pair
    drafted = [model.using(draft=draft, draft_tokens=count) for count in (1, 2, 3, 7)]
    results = [
        assert_same(drafted[seed % 4], model, PROMPT, 12, seed=seed, **SAMPLINGS[seed % 5]) for seed in range(100)
    ]
    assert 0.1 < sum(each.accepted for each in results) / sum(each.proposed for each in results) < 0.9


@pytest.mark.parametrize("decoder", ["recompute", "cached", "graph"])
@pytest.mark.parametrize("draft_decoder", ["recompute", "graph"])
def test_a_model_accepts_all_that_it_proposes_itself(pair, decoder, draft_decoder):
    """So the draft's cache, noise, window and penalty are all right, which equal text alone would not show."""
    model = pair[0].using(decoder=decoder, window=5, sinks=1)
    drafted = model.using(draft=model.using(decoder=draft_decoder), draft_tokens=3)
    for seed in 1, 2:
        result = assert_same(drafted, model, [7], 29, seed=seed, ignore_eos=True, repetition_penalty=2)
        assert (result.proposed, result.accepted) == (21, 21)


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"logprobs": True}, {"stop": "ab"}])
def test_runs_of_rounds_follow_each_other_with_no_wait(monkeypatch, options):
    device, follows, start = Replaying(), [], Rounds.start
    monkeypatch.setattr(Rounds, "start", lambda *arguments: follows.append(arguments[-1]) or start(*arguments))
    model = made(dataclasses.replace(BIG, context=300), device, tokenizer=byte_tokenizer())
    drafted = model.using(draft=made(dataclasses.replace(SMALL, context=280), device, 1), draft_tokens=2)
    result = assert_same(drafted, model, PROMPT, 296, seed=2, **options)
    assert "".join(drafted.stream(PROMPT, 296, seed=2, **options)) == result.text
    assert not follows[0] and sum(follows) > 2


def test_a_proposal_is_what_the_draft_would_have_written_there(pair):
    model, draft = pair
    result = model.using(draft=draft, draft_tokens=3).generate(PROMPT, 40, seed=3, ignore_eos=True)
    assert result.proposals[0] is None and 0 < result.accepted < result.proposed
    for index, proposal in enumerate(result.proposals):
        assert proposal in (None, *draft.generate(PROMPT + result.tokens[:index], 1, seed=3).tokens)


@pytest.mark.parametrize("draft_context", [96, 90, 8, 200])
def test_either_context_may_end(pair, draft_context):
    model = pair[0]
    draft = made(dataclasses.replace(SMALL, context=draft_context), model.weights.device)
    for count in 1, 4:
        result = assert_same(model.using(draft=draft, draft_tokens=count), model, [3] * 70, 50, seed=0, ignore_eos=True)
        assert result.finish_reason == "context" and (result.proposed > 0) == (draft_context > 8)


def test_streams_stops_and_the_end_of_text(pair):
    model, draft = pair
    drafted, reasons = model.using(draft=draft, draft_tokens=4), set()
    for seed in range(12):
        options = {"seed": seed, "stop": list("abcde"), "temperature": 1.5}
        result, stream = assert_same(drafted, model, "Hi", 60, **options), drafted.stream("Hi", 60, **options)
        assert list(stream) == list(model.stream("Hi", 60, **options))
        assert stream.result.proposals == result.proposals
        reasons.add(result.finish_reason)
    assert reasons == {"stop", "eos", "length"}


def test_two_streams_take_turns_and_one_may_be_dropped(pair):
    model, draft = pair
    drafted = model.using(draft=draft, draft_tokens=2)
    first, second = (drafted.stream("Hi", 30, seed=seed, ignore_eos=True) for seed in (0, 1))
    for _ in range(9):
        next(first), next(second)
    second.close()
    assert_same(drafted, model, "Other", 20, seed=2)
    list(first)
    assert first.result.tokens == model.generate("Hi", 30, seed=0, ignore_eos=True).tokens


def test_a_batch_takes_no_draft(pair):
    model, draft = pair
    got, wanted = (each.generate([PROMPT, [1]], 9, seed=0) for each in (model.using(draft=draft), model))
    assert [(row.tokens, row.proposals, row.accepted) for row in got] == [(row.tokens, None, 0) for row in wanted]
    assert "a single prompt is drafted by random" in str(model.using(draft=draft).plan)


def test_drafting_may_stop_and_start_again(pair, monkeypatch):
    model, (counts, generator) = pair[0], ([0, 0, 1, 3], np.random.default_rng(0))
    monkeypatch.setattr(Tuner, "count", lambda self: int(generator.choice(counts)) * self.has_timed(0))
    drafted = model.using(draft=model)
    results = [assert_same(drafted, model, PROMPT, 90, seed=seed, ignore_eos=True) for seed in range(4)]
    assert all(each.accepted == each.proposed for each in results) and sum(each.accepted for each in results) > 20


def test_with_no_count_the_draft_gets_a_trial(pair):
    model, draft = pair
    for each in model, model.using(weights="int4"):  # which NumPy reads no faster
        assert assert_same(each.using(draft=draft), each, PROMPT, 80, seed=0, ignore_eos=True).proposed >= 2


@pytest.mark.parametrize(
    ("acceptance", "share", "lap", "least"),
    [(0.9, 0.05, 1.1, 3.2), (0.64, 0.24, 1.05, 1.2), (0.74, 0.66, 1.6, 0.95), (0, 0.2, 1, 0.95), (0.3, 0.9, 3, 0.98)],
)
def test_the_tuner_comes_near_the_best_count_or_none(acceptance, share, lap, least):
    tuner, generator, tokens, steps = Tuner(share), np.random.default_rng(0), 0, 0.0
    while tokens < 1500:
        if count := tuner.count():
            right, cost = min(generator.geometric(1 - acceptance) - 1, count), lap + count * share
            tuner.saw_rounds(count, 1, cost, right, min(right + 1, count))
        else:
            right, cost = 0, 1
            tuner.saw_steps(1, 1.0)
        tokens, steps = tokens + right + 1, steps + cost
    assert tokens / steps > least
    assert tokens_a_round(0.5, 2) == 1.75


@pytest.mark.parametrize("seed", range(8))
def test_the_tuner_keeps_to_one_proposal_where_runners_up_pay(seed):
    tuner, generator, counts = Tuner(0.23), np.random.default_rng(seed), []
    for _ in range(2):
        tuner.saw_steps(8, 8.0)
    while len(counts) < 1000:
        counts.append(count := tuner.count())
        right = min(generator.geometric(0.42) - 1, count)
        promoted = int(count == 1 and not right and generator.random() < 0.6)
        if count:
            tuner.saw_rounds(count, 1, 1.25 + 0.3 * count, right, min(right + 1, count), promoted)
        else:
            tuner.saw_steps(1, 1.0)
    assert counts.count(1) > 850


@pytest.mark.parametrize("device", [Device, pytest.param(Emulator, marks=pytest.mark.slow)])
def test_an_overflow_counts_only_in_the_text_itself(device):
    """The draft proposes token 7 alone, whose embedding is NaN to the model."""
    tensors = made(BIG, Device()).checkpoint.tensors
    wte, head = tensors["wte"].copy(), tensors["wte"].copy()
    wte[7], head[7] = np.nan, 0
    model = made(BIG, device(), wte=wte, head=head)
    shift = np.full(16, 100, np.float32)
    draft = made(
        SMALL, device(), head=np.eye(256, 1, -7, np.float32) * np.ones(16, np.float32), **{"final_norm.bias": shift}
    )
    assert_same(model.using(draft=draft, draft_tokens=2), model, PROMPT, 6, temperature=0)
    with pytest.raises(gpt2lab.LabError, match="not finite"):
        model.using(draft=draft, draft_tokens=2).generate([1, 7], 6)


def test_kernels_give_the_same_text(kernel_device):
    model = gpt2lab.random_model(dataclasses.replace(BIG, layers=1), device=kernel_device, precision="float32")
    drafted = model.using(draft=gpt2lab.random_model(SMALL, device=kernel_device), draft_tokens=2)
    result = assert_same(drafted, model, PROMPT, 8, temperature=2, seed=1, logprobs=True, repetition_penalty=2)
    assert 0 < result.accepted < result.proposed


@pytest.mark.parametrize(
    "device", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_megakernels_draft_and_check(device):
    config = gpt2lab.Config(layers=1, heads=2, width=128, context=64, vocabulary=256)
    model = gpt2lab.random_model(config, device=device).using(decoder=MEGAKERNEL.replace(MOST_BLOCKS=4))
    drafted = model.using(draft=model.using(weights="int8"), draft_tokens=3)
    assert assert_same(drafted, model, PROMPT, 9, seed=0).accepted == 6


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 0.3, "seed": 1, "repetition_penalty": 1.1, "logprobs": True}],
    ids=str,
)
@pytest.mark.parametrize(
    "device", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_runner_up_may_take_the_proposals_place(device, options, monkeypatch):
    """The draft is the model with a blurred head. Its rounds go on to the end of the context, under a window."""
    config, promoted = gpt2lab.Config(layers=2, heads=2, width=128, context=24, vocabulary=61), []
    monkeypatch.setattr(Tuner, "count", lambda self: 1)
    monkeypatch.setattr(Tuner, "saw_rounds", lambda self, *seen: promoted.append(seen[-1]))
    model = gpt2lab.random_model(config, device=device).using(decoder=MEGAKERNEL.replace(MOST_BLOCKS=4), window=6)
    monkeypatch.setattr(model.weights.device, "_races", True, raising=False)
    head = model.checkpoint.tensors["wte"] + np.random.default_rng(0).normal(0, 0.04, (61, 128)).astype(np.float32)
    drafted = model.using(draft=made(config, model.weights.device, head=head).using(window=6))
    result = assert_same(drafted, model, [5, 9, 31], 30, **options)
    assert result.finish_reason == "context" and 0 < sum(promoted) < result.accepted


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", [None, "graph", "cached"])
def test_on_a_gpu_real_text_differs_only_at_near_ties(decoder):
    model = gpt2lab.load("gpt2", "cuda").using(decoder=decoder)
    drafted = model.using(draft=gpt2lab.load("distilgpt2", "cuda").using(decoder=decoder), draft_tokens=3)
    pairs = [[each.generate("The", 100, seed=seed, ignore_eos=True) for each in (drafted, model)] for seed in range(20)]
    assert sum(got.tokens == wanted.tokens for got, wanted in pairs) >= 12
    assert sum(got.accepted for got, _ in pairs) > 0.5 * sum(got.proposed for got, _ in pairs)


@pytest.mark.slow
def test_a_draft_whose_launch_is_refused_takes_its_next_best_plan():
    class Refusing(Emulator):
        has_graphs = True

        def prepare(self, launch):
            def refuse():
                raise LaunchRefusedError("The driver refused.", launch.kernel.name)

            return refuse if launch.cooperative else super().prepare(launch)

    config, device = dataclasses.replace(BIG, layers=1, context=16), Refusing()
    draft = made(config, device, precision="float16")
    model = draft.using(decoder="graph")
    with pytest.warns(UserWarning, match='The decoder is now "graph"'):
        assert assert_same(model.using(draft=draft, draft_tokens=2), model, [1], 4, seed=0).accepted == 2
    assert not model.planner.notes


def test_a_pair_that_does_not_fit_is_refused(pair):
    model, draft = pair
    device = model.weights.device
    for settings, message in [
        ({"draft": made(dataclasses.replace(SMALL, vocabulary=255), device)}, "vocabulary of 255 tokens"),
        ({"draft": made(SMALL, device, tokenizer=byte_tokenizer(1))}, "Token 0 is"),
        ({"draft": made(SMALL, Emulator())}, "The draft is on emulator"),
        ({"draft": "distilgpt2"}, "draft must be a model"),
        ({"draft": model.using(draft=draft)}, "a draft of its own"),
        ({"draft_tokens": 2}, "this model has none"),
        ({"draft": draft, "draft_tokens": 8}, "from 1 to 7"),
        ({"draft": draft, "decode_attention": "staged"}, "several tokens of a row"),
    ]:
        with pytest.raises(gpt2lab.LabError, match=message):
            model.using(**settings)
    assert model.using(draft=draft).using(draft=None).generate([1], 3).proposals is None
