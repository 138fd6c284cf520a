import dataclasses
import gc
import math

import numpy as np
import pytest

import gpt2lab
from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints.checkpoint import random_checkpoint
from gpt2lab.checkpoints.tokenizer import read_tokenizer
from gpt2lab.model import scheduler
from gpt2lab.model.decoders import Decoding
from gpt2lab.model.model import Model
from gpt2lab.model.weights import Weights
from gpt2lab.ops.sample import kept_weights, waiting_times
from tests.model.saved_models import write_model

END = 50256


@pytest.fixture(scope="module")
def writer(tiny):
    """A tiny model with GPT-2's tokenizer, and 47 more rows than that has ids."""
    checkpoint = random_checkpoint(gpt2lab.Config(layers=1, heads=1, width=8, context=32, vocabulary=50304), 0)
    checkpoint = dataclasses.replace(checkpoint, tokenizer=read_tokenizer(hub.fetch_tokenizer(hub.GPT2)))
    return Model(Weights(checkpoint, tiny.weights.device), tiny.settings)


@pytest.fixture
def saying(writer, monkeypatch):
    """The same model, made to say the given tokens, three to a run."""

    def saying(tokens):
        class Scripted(Decoding):
            run_length, outruns_device, _logits_program = 3, True, None

            def stepper(self, steps):
                return lambda: self._run(steps)

            def _run(self, steps):
                self.slots.tokens[0, 1:] = [*tokens, *[END] * 32][: self.slots.capacity - 1]
                self.slots.count_steps(1, steps)
                self.slots.table.positions[0] = self.slots.host.positions[0]

        monkeypatch.setattr(scheduler, "decoding_for", lambda slots, rows: Scripted(None, slots, rows))
        return writer

    return saying


def test_a_character_that_spans_tokens_streams_whole(saying):
    model = saying([482, 12520, 99, 232])
    assert list(model.stream("x")) == ["ok", " ", "", "🦊"]
    assert "".join(model.stream("x", 3)) == model.generate("x", 3).text == "ok \ufffd"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("e tw", "on", "stop"),
        (["three", "two"], "one ", "stop"),
        ("one", "", "stop"),
        ("two thread", "one two three", "eos"),
        ("three!", "one two three", "eos"),
    ],
)
def test_the_text_ends_before_a_stop_string_streamed_or_not(saying, writer, stop, text, reason):
    model = saying(writer.tokenizer.encode("one two three"))
    result, stream = model.generate("x", stop=stop), model.stream("x", stop=stop)
    assert (result.text, result.finish_reason) == (text, reason)
    assert ("".join(stream), stream.result.finish_reason, stream.result.tokens) == (text, reason, result.tokens)


def test_the_end_of_text_ends_a_row_unless_it_is_ignored(saying):
    model = saying([64, END, 65])
    assert model.generate("x", 3).tokens == [64]
    assert model.generate("x", 3, ignore_eos=True).text == "a<|endoftext|>b"


def test_any_end_token_of_the_checkpoint_ends_a_row_even_with_no_tokenizer(tmp_path):
    tokens = gpt2lab.load(write_model(tmp_path), "cpu").generate([1], 5, seed=0).tokens
    assert len(set(tokens)) == 5
    model = gpt2lab.load(write_model(tmp_path, eos_token_id=[tokens[4], tokens[2]]), "cpu")
    stream = model.stream([1], 5, seed=0)
    assert len(list(stream)) == 2
    for result in model.generate([1], 5, seed=0), stream.result:
        assert (result.tokens, result.finish_reason) == (tokens[:2], "eos")
    assert model.generate([1], 5, seed=0, ignore_eos=True).tokens == tokens


def test_an_empty_prompt_starts_from_the_end_of_text(writer):
    expected = writer.generate([END], 3, 0).tokens
    assert writer.generate("", 3, 0).tokens == writer.generate(["", "Hi"], 3, 0)[0].tokens == expected


def test_each_row_of_a_batch_has_its_own_stop(writer):
    prompts = ["Hi", "The kettle is"]
    first, second = writer.generate(prompts, 6, seed=0)
    stop = writer.tokenizer.decode(first.tokens[2:3])
    stopped, unstopped = writer.generate(prompts, 6, seed=0, stop=stop)
    assert (stopped.tokens, stopped.finish_reason) == (first.tokens[:3], "stop")
    assert (unstopped.text, unstopped.finish_reason) == (second.text, "length")


def test_an_array_of_texts_is_a_batch(writer):
    results = [writer.generate(kind(["Hi", "The kettle is"]), 2, 0) for kind in (list, np.array)]
    assert [row.text for row in results[0]] == [row.text for row in results[1]]


def test_an_id_that_the_tokenizer_lacks_is_never_sampled(writer, monkeypatch):
    bias = np.zeros(50304, np.float32)
    bias[50257:] = 100
    monkeypatch.setitem(writer.weights.in_precision(writer.planner.precision), "head.bias", bias)
    assert max(writer.generate("x", 5).tokens + writer.generate("x", 5, 0).tokens) <= END


@pytest.mark.parametrize(
    ("prompt", "wanted", "got", "reason"),
    [(3, 0, 0, "length"), (3, 1, 1, "length"), (92, 4, 4, "length"), (92, 10, 4, "context"), (96, 1, 0, "context")],
)
def test_lengths(tiny, prompt, wanted, got, reason):
    result = tiny.generate([1] * prompt, wanted)
    assert (len(result.tokens), len(result.token_seconds), result.finish_reason) == (got, got, reason)
    assert (result.tokens_per_second > 0) == (got > 1)
    assert len(list(tiny.stream([1] * prompt, wanted))) == got


@pytest.mark.parametrize("decoder", ["recompute", "cached", "graph"])
def test_each_row_of_a_batch_is_its_own_run_with_its_own_seed(tiny_on, device, decoder):
    model = tiny_on(device).using(decoder=decoder)
    prompts, new = [[5], list(range(94)), [7, 8, 9], list(range(96))], 3 if device == "emulator" else 20
    together = model.generate(prompts, new, top_k=50, top_p=0.9, seed=3)
    alone = [model.generate(prompt, new, top_k=50, top_p=0.9, seed=3 + i) for i, prompt in enumerate(prompts)]
    assert [row.tokens for row in together] == [row.tokens for row in alone]
    assert [row.finish_reason for row in together] == ["length", "context", "length", "context"]


def test_seeds(tiny):
    runs = [tiny.generate([1], 12, seed=seed).tokens for seed in (1, 1, 2, None, None)]
    assert runs[0] == runs[1]
    assert len({tuple(run) for run in runs}) == 4


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-8}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-9, "top_k": 10**12}],
    ids=str,
)
def test_the_best_token_always_survives(tiny_on, device, options):
    model = tiny_on(device)
    assert model.generate([1, 2], 3, **options).tokens == model.generate([1, 2], 3, temperature=0).tokens


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(None, 0.7, 2), (None, 0.5, 1), (None, 1.0, 3), (2, 1.0, 2), (9, 1.0, 3), (2, 0.65, 1)]
)
def test_top_k_and_top_p_keep(top_k, top_p, kept):
    assert np.count_nonzero(kept_weights(np.log([0.6, 0.3, 0.1]), 1.0, top_k, top_p)) == kept


def test_the_race_draws_tokens_as_often_as_their_probability():
    probabilities = np.array([0.6, 0.3, 0.1])
    draws = [np.argmax(probabilities / waiting_times(seed, at, 3)) for seed in range(60) for at in range(60)]
    np.testing.assert_allclose(np.bincount(draws) / len(draws), probabilities, atol=0.025)


def test_interleaved_and_dropped_streams_do_not_disturb_each_other(tiny_on, device):
    model = tiny_on(device)
    first, second, dropped = (model.stream([token], 4, seed=token) for token in (1, 2, 3))
    next(dropped)
    del dropped
    assert len(list(zip(first, second, strict=True))) == 4
    assert [first.result.tokens, second.result.tokens] == [model.generate([t], 4, seed=t).tokens for t in (1, 2)]


@pytest.mark.gpu
def test_a_dropped_stream_gives_its_memory_back(tiny_on):
    import cupy

    model = tiny_on("cuda")
    model.generate([1], 3)
    gc.collect()
    before = cupy.get_default_memory_pool().used_bytes()
    next(model.stream([1], 50))
    assert cupy.get_default_memory_pool().used_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": [1] * 97}, "97 tokens.*96"),
        ({"prompt": [-1]}, "not a token id"),
        ({"prompt": None}, "Token ids must be"),
        ({"prompt": "text"}, "needs a tokenizer"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": "a"}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"ignore_eos": "false"}, "ignore_eos must be True or False"),
        ({"logprobs": 5}, "logprobs must be True or False"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"repetition_penalty": math.inf}, "repetition_penalty"),
        ({"repetition_penalty": "1.2"}, "repetition_penalty"),
    ],
)
@pytest.mark.parametrize("method", ["generate", "stream"])
def test_bad_input_is_refused_at_once(tiny, method, options, message):
    with pytest.raises(gpt2lab.LabError, match=message):
        getattr(tiny, method)(**{"prompt": [1]} | options)
