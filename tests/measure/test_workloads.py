"""The workloads call what a user calls. A clock that counts tokens stands in for a GPU."""

from types import SimpleNamespace

import pytest

import gpt2lab
from gpt2lab.measure.whole_model import workloads
from gpt2lab.measure.whole_model.workloads import OTHER_WORKLOADS, WORKLOADS


class CountedModel:
    """A prompt costs a microsecond a token, and a step 100."""

    config = gpt2lab.Config()

    def __init__(self):
        self.seconds, self.lengths = 0.0, []

    def using(self):
        return self

    def generate(self, prompt, max_new_tokens, **options):
        self.lengths.append(len(prompt[0] if hasattr(prompt, "ndim") and prompt.ndim == 2 else prompt))
        self.seconds += 1e-6 * (self.lengths[-1] + 100 * max_new_tokens)

    def stream(self, prompt, max_new_tokens, **options):
        yield self.generate(prompt, max_new_tokens)


@pytest.fixture
def model(monkeypatch):
    counted = CountedModel()
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=lambda: counted.seconds))
    return counted


def test_decode_leaves_the_prompt_out_and_a_stream_counts_it_in(model):
    assert WORKLOADS["decode batch 8"].repeat(model)[0] == pytest.approx(100)
    assert WORKLOADS["stream"].repeat(model)[0] == pytest.approx(100.5)


def test_every_first_token_is_of_a_new_length(model):
    (worst,) = WORKLOADS["first token worst"].repeat(model)
    assert worst == pytest.approx(100 + max(model.lengths))
    assert len(WORKLOADS["first token"].repeat(model)) == 100
    timed = [length for length in model.lengths if length >= 5]
    assert len(set(timed)) == len(timed) == 200


def test_a_workload_says_why_it_cannot_be_timed(monkeypatch):
    monkeypatch.setattr(workloads, "cached_weights", lambda repository: None)
    device = SimpleNamespace(memory_bytes=6 * 2**30)
    reasons = {name: reason for name, each in WORKLOADS.items() if (reason := each.why_not_on(device))}
    assert reasons.keys() == {"decode batch 256", "ragged", "score"} and "gpt2lab fetch" in reasons["score"]


def test_a_drafted_workload_loads_its_pair_and_times_many_texts(model, monkeypatch):
    workload, tiny = OTHER_WORKLOADS["drafted gpt2-medium"], gpt2lab.Config(layers=1, heads=1, width=8, vocabulary=9)
    loaded = []
    monkeypatch.setattr(
        workloads, "load", lambda name, device: loaded.append(name) or gpt2lab.random_model(tiny, 0, "cpu")
    )
    plan = workload.model(weights="int8").plan
    assert (loaded, plan.weights, plan.draft) == (["gpt2-medium", "distilgpt2"], "int8", "random")

    monkeypatch.setattr(workloads, "cached_weights", lambda repository: "distil" not in repository)
    assert "gpt2lab fetch distilgpt2" in workload.why_not_on(SimpleNamespace(memory_bytes=2**34))
    monkeypatch.setattr(workloads, "sequence", lambda *_: list(range(1000)))
    model.checkpoint = None
    model.generate = lambda ids, new, temperature, seed, ignore_eos: model.lengths.append((ids[0], seed))
    assert len(workload.repeat(model)) == 21 and len(set(model.lengths)) > 21
