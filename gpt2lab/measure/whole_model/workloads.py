"""What users wait for, timed by the host's clock around the public call. `bench`, recordings and the docs read this."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.hub import cached_weights, hub_repository
from gpt2lab.files import DATA, read_text
from gpt2lab.measure.kernel.benchmark import median_and_spread
from gpt2lab.measure.whole_model.phases import NEW_TOKENS, PROMPT, need_gpu, random_ids, repeated
from gpt2lab.model.batches import row_bytes, rows_that_fit
from gpt2lab.model.inputs import sequence
from gpt2lab.model.model import Model, load, random_model
from gpt2lab.model.packing import Layout
from gpt2lab.model.scoring import score_program
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.program import Program

REAL_MODEL = "gpt2"

_FIRST_TOKEN_LENGTHS = np.random.default_rng(0).permutation(np.arange(5, 401)).tolist()
_RAGGED_PROMPTS, _PASSAGES, _PASSAGE_WORDS = 512, 5000, 70  # so many words of the prose are about 85 tokens
_WARMING_CALLS, _TIMED_CALLS = 4, 21
_PACKED = Layout(1, 4096, "packed")


@dataclass(frozen=True, kw_only=True)
class WorkloadTime:
    microseconds: float  # the median
    spread: float  # the interquartile range, in microseconds
    gpu: str
    origin: str = "live"
    stale: bool = False


@dataclass(frozen=True)
class Workload:
    title: str
    repeat: Callable[[Model], list[float]]  # the microseconds of each of a few runs
    programs: Callable[[Model], list[Program]]  # the launches that take most of its time
    reads_text: bool = False  # and so needs the real weights and their tokenizer. The others take random weights
    rows: int = 1  # that must decode together
    model_name: str = REAL_MODEL
    draft_name: str | None = None

    def model(self, preset: str | None = None, **settings: Any) -> Model:
        """The one that it is timed on, with these arguments of `using`."""
        name = self.model_name
        model = load(name, "cuda") if self.reads_text else random_model(Config.named(name), device="cuda")
        return model.using(preset, **settings, draft=load(self.draft_name, "cuda") if self.draft_name else None)

    def time(self, model: Model) -> WorkloadTime:
        need_gpu(model)
        median, spread = median_and_spread(self.repeat(model))
        return WorkloadTime(microseconds=median, spread=spread, gpu=model.weights.device.description)

    def why_not_on(self, device: Device) -> str | None:
        for name in filter(None, (self.model_name, self.draft_name) if self.reads_text else ()):
            if (repository := hub_repository(name)) and not cached_weights(repository):
                return f"This workload needs the real weights of {name}. Run `gpt2lab fetch {name}` to download them."
        each = row_bytes(Config(), FLOAT16, tokens=1, logits=2, cached=PROMPT + NEW_TOKENS)
        if self.rows > rows_that_fit(device, 1, each):
            return f"A batch of {self.rows} would be split to fit this GPU, so its step has no time."
        return None


def _microseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - started)


def _prefill(model: Model) -> list[float]:
    def forward() -> None:
        model.forward(ids)
        model.weights.device.mark().wait()

    ids = random_ids(model, 4, 1024)
    return repeated(partial(_microseconds, forward))


def _decode(title: str, rows: int) -> Workload:
    """The prompt is left out by taking away a call that ends at the first token."""

    def repeat(model: Model) -> list[float]:
        generate = partial(model.generate, random_ids(model, rows, PROMPT), temperature=0, ignore_eos=True)
        first = statistics.median(repeated(partial(_microseconds, partial(generate, 1))))
        wholes = repeated(partial(_microseconds, partial(generate, NEW_TOKENS)))
        return [(whole - first) / (NEW_TOKENS - 1) for whole in wholes]

    return Workload(title, repeat, lambda model: [model.step_program(rows, PROMPT + NEW_TOKENS // 2)], rows=rows)


def _first_tokens(model: Model, lengths: list[int]) -> list[float]:
    """Of a model that has made one token before, after a prompt shorter than any of these."""
    model, ids = model.using(), random_ids(model, 1, max(lengths))[0].tolist()
    model.generate(ids[:2], max_new_tokens=1)
    return [_microseconds(partial(model.generate, ids[:length], max_new_tokens=1)) for length in lengths]


def _one_row(model: Model) -> list[Program]:
    return [model.prompt_program(1, 2 * PROMPT), model.step_program(1, 2 * PROMPT, temperature=0.8)]


def _stream(model: Model) -> list[float]:
    stream = partial(model.stream, random_ids(model, 1, PROMPT)[0], NEW_TOKENS, seed=0, ignore_eos=True)
    return repeated(lambda: _microseconds(lambda: list(stream())) / NEW_TOKENS)


def _ragged(model: Model) -> list[float]:
    ids, generator = sequence(read_text(DATA / "prose.txt"), model.checkpoint), np.random.default_rng(0)
    lengths = generator.integers(8, 512, _RAGGED_PROMPTS)
    starts = generator.integers(len(ids) - lengths)
    prompts = [ids[start : start + length].tolist() for start, length in zip(starts, lengths, strict=True)]
    return repeated(partial(_microseconds, partial(model.generate, prompts, NEW_TOKENS, 0.8, seed=0, stop="\n")))


def _score(model: Model) -> list[float]:
    words = read_text(DATA / "prose.txt").split()
    ends = np.random.default_rng(0).integers(_PASSAGE_WORDS, len(words), _PASSAGES)
    contexts, texts = [" ".join(words[end - _PASSAGE_WORDS : end]) for end in ends], [f" {words[end]}" for end in ends]
    return repeated(partial(_microseconds, partial(model.score, texts, contexts)))


def _whole_calls(model: Model) -> list[float]:
    """Each call has another prompt and seed, since what a draft gains depends on the text. The first few warm up."""
    ids = sequence(read_text(DATA / "prose.txt"), model.checkpoint)
    starts = np.random.default_rng(0).integers(len(ids) - PROMPT, size=_WARMING_CALLS + _TIMED_CALLS).tolist()
    calls = [partial(model.generate, ids[at : at + PROMPT], NEW_TOKENS, 0.8, seed=at, ignore_eos=True) for at in starts]
    return [_microseconds(call) for call in calls][_WARMING_CALLS:]


def _sampled(name: str, draft: str | None = None) -> Workload:
    title = f"{NEW_TOKENS} sampled tokens of {name}" + (f", drafted by {draft}" if draft else "")
    return Workload(title, _whole_calls, _one_row, reads_text=True, model_name=name, draft_name=draft)


def _packed_pass(model: Model) -> Program:
    return score_program(model.weights, model.planner, _PACKED, rows=64)


# The worst first token comes before any other generation, so that nothing has been loaded for it.
WORKLOADS = {
    "prefill 4x1024": Workload("Prefill of 4 x 1024 tokens", _prefill, lambda model: [model.prefill_program(4, 1024)]),
    "first token worst": Workload(
        "First token, the worst of 100", lambda model: [max(_first_tokens(model, _FIRST_TOKEN_LENGTHS[:100]))], _one_row
    ),
    "first token": Workload("First token", lambda model: _first_tokens(model, _FIRST_TOKEN_LENGTHS[100:200]), _one_row),
    "stream": Workload("Stream, a token", _stream, _one_row),
    "decode batch 1": _decode("Decode at batch 1, a token", 1),
    **{f"decode batch {rows}": _decode(f"Decode at batch {rows}, a step", rows) for rows in (8, 32, 256)},
    "ragged": Workload(
        "512 ragged prompts, each to its first newline",
        _ragged,
        lambda model: [_packed_pass(model), model.step_program(_RAGGED_PROMPTS, 2 * PROMPT, temperature=0.8)],
        reads_text=True,
    ),
    "score": Workload("Scoring 5,000 passages", _score, lambda model: [_packed_pass(model)], reads_text=True),
}
# These are timed only when they are named, and no recording keeps them. They show what quantizing and drafting gain.
OTHER_WORKLOADS = {
    "decode gpt2-xl": replace(_decode("Decode of the 1.5B shape at batch 1, a token", 1), model_name="gpt2-xl"),
    "sampled gpt2": _sampled("gpt2"),
    "drafted gpt2": _sampled("gpt2", "distilgpt2"),
    "sampled gpt2-medium": _sampled("gpt2-medium"),
    "drafted gpt2-medium": _sampled("gpt2-medium", "distilgpt2"),
}
