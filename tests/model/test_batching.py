"""Continuous batching, kept batches, log-probabilities and the repetition penalty."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpt2lab
from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints.checkpoint import random_checkpoint
from gpt2lab.checkpoints.tokenizer import read_tokenizer
from gpt2lab.model import generation, scheduler
from gpt2lab.model.decoders import Decoding, Run
from gpt2lab.model.model import Model
from gpt2lab.model.settings import Settings
from gpt2lab.model.weights import Weights
from gpt2lab.runtime import kept
from gpt2lab.runtime.detection import open_device
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.program import Program

CONFIG = gpt2lab.Config(layers=2, heads=2, width=32, context=48, vocabulary=256)  # GPT-2's first ids are single bytes


class Replaying(Device):
    """NumPy, with a GPU's buckets, kept passes and runs of steps."""

    has_graphs = True


def model_on(name, precision="float32"):
    tokenizer = read_tokenizer(hub.fetch_tokenizer(hub.GPT2))
    checkpoint = dataclasses.replace(random_checkpoint(CONFIG, 0), tokenizer=tokenizer, end_tokens=frozenset(range(9)))
    return Model(Weights(checkpoint, Replaying() if name == "replaying" else open_device(name)), Settings(precision))


@pytest.fixture(scope="module", params=["cpu", "replaying", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    return model_on(request.param)


def outcome(result):
    return result.tokens, result.text, result.finish_reason


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.integers(1, 48), min_size=1, max_size=24),
    slots=st.sampled_from([1, 2, 4, 8, 1024]),
    decoder=st.sampled_from([None, None, "cached", "recompute"]),
    options=st.fixed_dictionaries(
        {
            "max_new_tokens": st.integers(0, 30),
            "stop": st.sampled_from([(), "e", list("abcxyz"), ["é", "!", "\ufffd\ufffd"]]),
            "temperature": st.sampled_from([1.0, 5.0]),
            "top_k": st.sampled_from([None, 20]),
            "ignore_eos": st.booleans(),
            "repetition_penalty": st.sampled_from([1.0, 1.5]),
        }
    ),
    seed=st.integers(0, 2**64),
)
def test_any_ragged_batch_gives_its_solo_runs(model, monkeypatch, lengths, slots, decoder, options, seed):
    monkeypatch.setattr(generation, "_MOST_SLOTS", slots)
    prompts = [np.random.default_rng([seed, row]).integers(256, size=size) for row, size in enumerate(lengths)]
    together = (model.using(decoder=decoder) if decoder else model).generate(
        prompts, seed=seed, logprobs=True, **options
    )
    for row, (prompt, result) in enumerate(zip(prompts, together, strict=True)):
        alone = model.generate(prompt, seed=seed + row, logprobs=True, **options)
        assert outcome(result) == outcome(alone)
        np.testing.assert_allclose(result.logprobs, alone.logprobs, atol=1e-3)
        assert len(result.token_seconds) == len(result.tokens)


def test_a_finished_row_leaves_and_a_waiting_one_takes_its_slot(monkeypatch):
    model, sizes, start = model_on("cpu"), [], scheduler.Decoding.start
    monkeypatch.setattr(generation, "_MOST_SLOTS", 2)
    monkeypatch.setattr(scheduler.Decoding, "start", lambda self, steps: sizes.append(self.rows) or start(self, steps))
    results = model.generate([[9] * (48 - room) for room in (8, 2, 3)], ignore_eos=True)
    assert [len(result.tokens) for result in results] == [8, 2, 3]
    assert sizes == [2] * 5 + [1] * 3


def test_a_users_sampler_that_takes_one_seed_gives_each_row_its_own(kernel_device_name, monkeypatch):
    shipped = gpt2lab.variant("sample", "spread")
    source = shipped.source.replace("Seed seed", "unsigned long long seed").replace("seed_of_row(seed, b)", "seed + b")
    assert "Seed" not in source
    model, prompts = model_on(kernel_device_name), [[9] * 46, [10], [11] * 48, [12, 13], [14]]
    monkeypatch.setattr(generation, "_MOST_SLOTS", 2)
    own, ours = (
        model.using(sample=each).generate(prompts, 3, seed=5) for each in (shipped.replace(source=source), None)
    )
    assert list(map(outcome, own)) == list(map(outcome, ours))


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device_name(request):
    return request.param


@pytest.mark.parametrize("name", ["threshold", "rejection", "spread"])
def test_the_shipped_samplers_take_a_seed_for_each_row(kernel_device_name, name):
    shape = {"B": 8, "S": 9, "V": 65, "P": 128, "temperature": 9.0, "row_seeds": True}
    assert gpt2lab.check(gpt2lab.variant("sample", name), kernel_device_name, shape=shape)


@pytest.mark.parametrize("decoder", ["recompute", "graph", "megakernel"])
@pytest.mark.parametrize("penalty", [1.0, 3.0])
def test_the_penalty_steers_and_the_logprobs_are_the_models_own(device, decoder, penalty):
    if (device, decoder) == ("cpu", "megakernel"):
        pytest.skip("cpu runs no kernels")
    model = model_on(device, "float16").using(decoder=decoder)
    prompts = [[20, 21, 20], [30] * 46]  # the second fills the context before the first has ended
    results = model.generate(prompts, 3, 0, ignore_eos=True, logprobs=True, repetition_penalty=penalty)
    assert [len(result.logprobs) for result in results] == [3, 2]
    for prompt, result in zip(prompts, results, strict=True):
        ids = prompt + result.tokens
        logits = model_on("cpu").logits(ids).astype(np.float64)
        for position, logprob in enumerate(result.logprobs, len(prompt)):
            row, seen = logits[position - 1], ids[:position]
            assert logprob == pytest.approx(row[ids[position]] - np.log(np.exp(row).sum()), abs=0.02)
            row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
            assert row[ids[position]] > row.max() - 0.02


def test_a_huge_penalty_repeats_no_token_and_is_no_overflow(device):
    tokens = model_on(device).generate([20], 6, 0, ignore_eos=True, repetition_penalty=1e300).tokens
    assert len({20, *tokens}) == 7


def test_logprobs_are_absent_unless_asked_for_and_follow_a_stream(model):
    assert model.generate([20], 2).logprobs is None
    stream = model.stream([20], 20, seed=1, ignore_eos=True, logprobs=True)
    for count in range(1, 21):
        next(stream)
        assert len(stream.result.logprobs) == len(stream.result.tokens) == count
    wanted = model.generate([20], 20, seed=1, ignore_eos=True, logprobs=True).logprobs
    np.testing.assert_allclose(stream.result.logprobs, wanted, atol=1e-5)


def test_after_the_first_call_no_length_lays_out_a_pass(monkeypatch):
    model = model_on("replaying")
    model.generate([20, 21], 2)
    added, add = [], Program.add
    monkeypatch.setattr(Program, "add", lambda *given: added.append(given[-1]) or add(*given))
    for length in range(1, 48):
        model.generate([20] * length, 2)
    assert not [use for use in added if hasattr(use, "op")]


@pytest.mark.parametrize(
    ("decoder", "streaming", "steps", "most_at_once"),
    [
        ("graph", False, [1, 32, 7], 2),
        ("graph", True, [1, 16, 16, 7], 2),
        ("cached", False, [1, 32, 7], 1),
        ("cached", True, [1] * 40, 1),
        ("recompute", False, [1] * 40, 1),
    ],
)
def test_steps_start_in_runs_and_ahead_only_where_launches_are_cheap(
    monkeypatch, decoder, streaming, steps, most_at_once
):
    model, events, start, reports = model_on("replaying").using(decoder=decoder), [], Decoding.start, Run.reports
    model.generate([20], 2)
    monkeypatch.setattr(Decoding, "start", lambda self, count: events.append(count) or start(self, count))
    monkeypatch.setattr(Run, "reports", lambda self: events.append(-self.steps) or reports(self))
    list(model.stream([20], 40, ignore_eos=True)) if streaming else model.generate([20], 40, ignore_eos=True)
    assert [count for count in events if count > 0] == steps
    assert np.cumsum(np.sign(events)).max() == most_at_once


def test_threads_share_a_model(model):
    def run(seed):
        return [outcome(result) for result in model.generate([[20] * (1 + seed), [21]], 12, seed=seed)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(16))) == list(map(run, range(16)))


def test_what_is_kept_is_bounded_is_given_back_and_goes_with_its_model(monkeypatch):
    monkeypatch.setattr(Replaying, "memory_bytes", 3_000_000)
    model = model_on("replaying")
    device, gc_was_on = model.weights.device, gc.isenabled()
    for rows in range(1, 40, 3):
        model.generate([[20] * rows] * rows, 2)
        assert 0 < model.workspace.kept.nbytes <= 1_000_000
    assert kept.release(device)
    assert model.workspace.kept.nbytes == 0
    model.generate([20], 2)
    gc.disable()
    try:
        del model
        assert not kept.release(device)
    finally:
        gc.enable() if gc_was_on else None


@pytest.mark.gpu
@pytest.mark.slow
def test_memory_has_stopped_growing_after_ten_thousand_calls():
    import cupy

    model, rng = gpt2lab.random_model(gpt2lab.Config(), device="cuda"), np.random.default_rng(0)

    def bytes_after(calls):
        for call in range(calls):
            prompts = [rng.integers(50257, size=rng.integers(1, 1000)) for _ in range(rng.choice([1, 1, 1, 2, 5]))]
            if call % 10 == 0:
                model.forward(prompts[0])
            elif call % 10 == 1:
                model.score([[1, 2]] * len(prompts), prompts)
            else:
                model.generate(prompts, int(rng.integers(1, 5)), seed=call)
        gc.collect()
        return cupy.get_default_memory_pool().total_bytes(), psutil.Process().memory_info().rss

    (card, host), (later_card, later_host) = bytes_after(10_000), bytes_after(5000)
    print(f"MB on the card: {card >> 20}, then {later_card >> 20}. On the host: {host >> 20}, then {later_host >> 20}")
    assert later_card <= 1.02 * card and later_host <= host + (32 << 20)


@pytest.mark.gpu
def test_kept_memory_gives_way_to_an_array_that_needs_it():
    import cupy

    pool = cupy.cuda.MemoryPool()  # in the shared one, a gap that an earlier test left could take the array
    with cupy.cuda.using_allocator(pool.malloc):
        model = model_on("cuda")
        model.generate([[20]] * 1000, 2)
        size = model.workspace.kept.nbytes
        pool.free_all_blocks()
        assert pool.free_bytes() < size // 4
        pool.set_limit(pool.total_bytes() + size // 8)
        assert model.weights.device.empty((size // 4,), np.uint8).size
    assert model.workspace.kept.nbytes == 0
