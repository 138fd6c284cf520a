"""docs/limits.md. A device with little memory stands in for a small card."""

import dataclasses
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import gpt2lab
from gpt2lab import limits
from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints.tokenizer import read_tokenizer
from gpt2lab.errors import OutOfMemoryError
from gpt2lab.measure.whole_model import phases
from gpt2lab.model import batches, inputs
from gpt2lab.model.model import Model
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.device import Device
from tests.model.saved_models import write_model

IDS = np.random.default_rng(0).integers(203, size=(21, 96))
PROMPTS = [row[: 30 + index].tolist() for index, row in enumerate(IDS)]


class SmallCard(Device):
    """Counts the bytes in use, and has only `free` of its `memory_bytes` to give: other programs hold the rest."""

    name = "cuda"
    memory_bytes = 10**9

    def __init__(self):
        self.free, self.used, self.peak, self.allocations, self.refusals = self.memory_bytes, 0, 0, 0, 0

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        if self.used + array.nbytes > self.free:
            self.refusals += 1
            raise OutOfMemoryError("The GPU is out of memory.")
        self.used, self.allocations = self.used + array.nbytes, self.allocations + 1
        self.peak = max(self.peak, self.used)
        weakref.finalize(array, self._release, array.nbytes)
        return array

    def _release(self, size):
        self.used -= size


@pytest.fixture
def card():
    return SmallCard()


@pytest.fixture
def model(tiny, card):
    """On the small card, whose counts start once the weights are there."""
    model = Model(Weights(tiny.checkpoint, card), tiny.settings)
    model.weights.in_precision(model.planner.precision)
    card.used = card.peak = card.allocations = 0
    return model


def tokens_of(results):
    return [result.tokens for result in results]


@pytest.mark.parametrize("decoder", ["cached", "recompute"])
@pytest.mark.parametrize("scarce", ["memory_bytes", "free"])
def test_a_batch_too_large_for_the_card_is_split_and_keeps_its_seeds(tiny, model, card, decoder, scarce):
    setattr(card, scarce, 700_000)
    results = model.using(decoder=decoder).generate(PROMPTS, 4, seed=7)
    assert tokens_of(results) == tokens_of(tiny.generate(PROMPTS, 4, seed=7))
    assert card.peak <= 700_000
    assert (card.refusals > 0, card.used) == (scarce == "free", 0)


@pytest.mark.parametrize("scarce", ["memory_bytes", "free"])
def test_logits_are_split_too(tiny, model, card, scarce):
    setattr(card, scarce, 1_000_000)
    np.testing.assert_allclose(model.logits(IDS), tiny.logits(IDS), atol=1e-5)
    assert card.peak <= 1_000_000


def test_fewer_texts_are_scored_at_once_on_a_full_card(tiny, model, card):
    card.free = 300_000
    assert [each.total for each in model.score(IDS)] == pytest.approx([each.total for each in tiny.score(IDS)])
    assert 0 < card.refusals <= 3  # while the passes shrink, and never again


def test_a_split_batch_gets_no_time(model, card, monkeypatch):
    monkeypatch.setattr(phases, "need_gpu", lambda model: None)
    assert phases.time_decode(model, 16, 40, 2) > 0
    card.free = 350_000
    with pytest.raises(gpt2lab.LabError, match="split"):
        phases.time_decode(model, 16, 40, 2)


def test_a_part_is_bounded_however_much_memory_there_is(card):
    assert [batches.rows_that_fit(card, tokens, 1) for tokens in (1, 1024, 10**6)] == [4096, 256, 1]


def test_a_user_with_no_home_can_run_kernels(tiny_on, monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", no_home)
    for name in ("GPT2LAB_CACHE", "GPT2LAB_DATA", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert tiny_on("emulator").plan.prefill  # it looks for saved winners
    assert gpt2lab.benchmark(gpt2lab.variant("gelu", "naive")).microseconds > 0
    with pytest.warns(UserWarning, match="GPT2LAB_CACHE"):
        gpt2lab.emulate('extern "C" __global__ void homeless() {}', "homeless", 1, 1, [])


CALLS = {
    "forward": lambda model: model.forward(IDS[0]).numpy(),
    "logits": lambda model: model.logits(IDS[:2]),
    "perplexity": lambda model: model.perplexity(IDS[0]),
    "generate": lambda model: tokens_of(model.generate(IDS[:2, :90], 3, seed=0)),
    "stream": lambda model: len(list(model.stream(IDS[0, :90], 3, seed=0))),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_out_of_memory_leaves_none_in_use_and_the_model_usable(tiny, model, card, call):
    card.free = 130_000  # enough to get part of the way
    with pytest.raises(gpt2lab.LabError, match="out of memory") as kept_as_a_notebook_does:
        call(model)
    assert (card.used, card.peak > 0, kept_as_a_notebook_does.value.__context__) == (0, True, None)
    card.free = card.memory_bytes
    np.testing.assert_allclose(call(model), call(tiny), atol=1e-4)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_interrupted_call_leaves_no_memory_in_use_and_the_next_is_right(tiny, model, card, call, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept_as_a_notebook_does:
        patch.setattr("gpt2lab.ops.call._run_reference", interrupt)
        call(model)
    assert (card.used, card.peak > 0, kept_as_a_notebook_does.value.__context__) == (0, True, None)
    np.testing.assert_allclose(call(model), call(tiny), atol=1e-4)


def test_a_dropped_stream_leaves_no_memory_in_use(model, card):
    next(model.stream([1], 50))
    assert (card.used, card.peak > 0) == (0, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forward(IDS), r"forward pass.*\d MB are needed.*has 1 MB.*smaller batch"),
        (lambda model: model.logits(IDS), r"logits.*1 MB are needed.*smaller batch"),
        (lambda model: model.generate([[1], [1] * 97]), "Prompt 1 of the batch.*97 tokens.*96"),
        (lambda model: model.generate([1], temperature=10**400), "temperature"),
        (lambda model: model.generate(Path("prompt.txt")), "Read or decode"),
        (lambda model: model.perplexity(["one", "two"]), "one text"),
        (lambda model: gpt2lab.random_model(gpt2lab.Config(layers=10**9), device="cpu"), "smaller Config"),
    ],
)
def test_past_a_limit_nothing_is_allocated(model, card, monkeypatch, call, message):
    card.memory_bytes = 10**6
    monkeypatch.setattr(limits, "host_bytes", lambda: 10**6)
    with pytest.raises(gpt2lab.LabError, match=message):
        call(model)
    assert card.allocations == 0


def test_a_checkpoint_larger_than_the_memory_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "host_bytes", lambda: 1000)
    with pytest.raises(gpt2lab.LabError, match=r"Reading .*model\.safetensors would run out of memory"):
        gpt2lab.load(write_model(tmp_path), "cpu")


def test_ten_times_the_text_takes_ten_times_the_passes_and_no_more_device_memory(model, card, monkeypatch):
    downloads, download = [], card.download
    monkeypatch.setattr(card, "download", lambda array: downloads.append(array.size) or download(array))
    model.perplexity(IDS[:4].ravel())
    usual, scored = card.peak, sum(downloads)
    model.perplexity(np.tile(IDS[:4].ravel(), 10)[:-5])
    assert (card.peak, sum(downloads) - scored) == (usual, 10 * scored - 5)


def test_a_long_text_takes_a_few_bytes_of_host_memory_a_token(tiny):
    config, tokenizer = gpt2lab.Config(), read_tokenizer(hub.fetch_tokenizer(hub.GPT2))
    checkpoint = dataclasses.replace(tiny.checkpoint, config=config, tokenizer=tokenizer)
    text = "The kettle is on.\n" * 50_000
    tracemalloc.start()
    ids = inputs.sequence(text, checkpoint)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(ids) == 300_000
    assert peak < 12 * len(ids)


def test_prompts_may_come_in_any_array(tiny):
    expected = tokens_of(tiny.generate([[1, 2], [3, 4]], 2, seed=0))
    ragged = np.empty(2, object)
    ragged[:] = [1, 2], np.array([3, 4], np.uint8)
    for prompts in np.array([[1, 2], [3, 4]]), ragged, ((1, 2), range(3, 5)):
        assert tokens_of(tiny.generate(prompts, 2, seed=0)) == expected
    assert tiny.generate(np.zeros((0, 3), int)) == []


@pytest.mark.gpu
def test_a_real_card_that_is_nearly_full_splits_a_batch(tiny_on):
    import cupy

    model, pool = tiny_on("cuda").using(precision="float32"), cupy.get_default_memory_pool()
    prompts = np.random.default_rng(0).integers(203, size=(400, 90))
    expected, logits = np.array(tokens_of(model.generate(prompts, 3, seed=1))), model.logits(prompts)
    model = model.using()  # without the activations that `logits` keeps
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 15_000_000)  # the whole batch needs 65 MB
    try:
        got = np.array(tokens_of(model.generate(prompts, 3, seed=1)))
        np.testing.assert_allclose(model.logits(prompts), logits, atol=1e-2)
    finally:
        pool.set_limit(0)
    assert (got == expected).mean() > 0.98  # another kernel's rounding may tip a near tie
