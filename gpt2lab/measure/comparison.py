"""Two models side by side: how much faster is the second, and does it still say the same?"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tensors import parameter_count
from gpt2lab.errors import LabError
from gpt2lab.files import DATA, read_text
from gpt2lab.measure.kernel.benchmark import median_and_spread
from gpt2lab.measure.sources import comparable_times
from gpt2lab.measure.whole_model.phases import NEW_TOKENS, random_ids, time_decode
from gpt2lab.model.model import Model
from gpt2lab.ops.op import is_whole
from gpt2lab.runtime.detection import gpu

_SCORED_TOKENS = {"cuda": 1024, "cpu": 256, "cpu with a kernel": 160, "emulator": 8}  # the slower model sets the number
_MOST_EMULATED = 32 * parameter_count(Config())  # tokens times parameters, to get past a window
_POSITION, _STEPS = 256, 8
_CACHED_STEPS = 32  # with a KV cache on both sides, steps are cheap, and a few would mostly time the host
_ROUNDS = range(3, 16)  # at least and at most
_TIMING_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Speedup:
    """One workload on both models."""

    model_microseconds: float
    other_microseconds: float
    ratio: float  # model over other, so above 1 `other` is faster; the median over rounds
    spread: float | None  # the ratio's interquartile range; None unless it is live


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`origin`, `gpu` and `stale` are of the times. KL and top-1 are always computed on the models' own devices."""

    prefill: Speedup | None = None  # of `batch` rows of `tokens` tokens
    decode: Speedup | None = None  # a token at batch 1, from `position` on
    batch: int
    tokens: int
    position: int
    mean_kl: float | None  # KL(model || other) of the next token's distribution, in nats
    top1_agreement: float | None  # from 0 to 1. Both are None if the tokens past a window cannot be scored
    scored: str  # what those two were taken on, or why they were not
    origin: str | None = None  # "live", "recorded", "modelled" if any time is, "estimated", or None with no times
    gpu: str | None = None
    stale: bool = False
    decoders: tuple[str, ...] = ()  # of the two models. Choosing one kernel can cost a model its megakernel
    precisions: tuple[str, ...] = ()  # of the two models. Choosing one kernel can change this too
    weights: tuple[str, ...] = ()  # how each stores its matrices: "int8", "int4", or its precision

    def __str__(self) -> str:
        lines = []
        decoders, precisions = (
            f", {' to '.join(pair)}" if len(set(pair)) > 1 else "" for pair in (self.decoders, self.precisions)
        )
        if self.weights != self.precisions and len(set(self.weights)) > 1:
            precisions += f", {' to '.join(self.weights)} weights"
        prefill, decode = f"prefill {self.batch} x {self.tokens}{precisions}", f"decode{decoders}{precisions}"
        for name, times in (prefill, self.prefill), (decode, self.decode):
            if times is not None:
                spread = "" if times.spread is None else f" (spread {times.spread:.2f})"
                lines.append(
                    f"{name}: {times.model_microseconds:,.0f} us to {times.other_microseconds:,.0f} us, "
                    f"{times.ratio:.2f} times as fast{spread}; "
                    f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
                )
        lines = lines or ["no times: they need both models on a GPU, or on the emulator for recorded or estimated ones"]
        if self.mean_kl is None:
            return "\n".join([*lines, f"no KL: {self.scored}"])
        return "\n".join([*lines, f"mean KL {self.mean_kl:.1e}, top-1 {self.top1_agreement:.1%}, on {self.scored}"])


def compare(model: Model, other: Model, *, batch: int = 4, tokens: int = 1024) -> Comparison:
    """Time two models in turns on prefill and decode, and compare their predictions on a page of prose.

    Prefill is `batch` rows of `tokens` tokens, or of the context if that is shorter. On the emulator the times come
    from a recording, as measured there or modelled from its kernels' times, or else are estimated for an H100. On
    `cpu` they are None. With a draft, decode is timed on a GPU alone, and on sampled text.

    If a model has a window, predictions are compared where the window hides keys, or not at all.
    """
    for each in model, other:
        if not isinstance(each, Model):
            raise LabError(f"compare takes two models, such as model and model.using(...), not {each!r}.")
    if model.config.vocabulary != other.config.vocabulary:
        sizes = f"{model.config.vocabulary:,} and {other.config.vocabulary:,}"
        raise LabError(f"The models have vocabularies of {sizes} tokens. Compare two that share one.")
    if not (is_whole(batch, 1) and is_whole(tokens, 1)):
        raise LabError(f"batch and tokens must be whole numbers of 1 or more, not {batch!r} and {tokens!r}.")
    context = min(model.config.context, other.config.context)
    tokens, position = min(tokens, context), max(0, min(_POSITION, context - _STEPS - 1))

    mean_kl, top1_agreement, scored = _predictions(model, other)
    on_gpu = model.device == other.device == "cuda"
    times = (_live if on_gpu else _without_gpu)(model, other, batch, tokens, position)
    return Comparison(
        **times,
        batch=batch,
        tokens=tokens,
        position=position,
        mean_kl=mean_kl,
        top1_agreement=top1_agreement,
        scored=scored,
        decoders=(model.plan.decoder, other.plan.decoder),
        precisions=(model.precision, other.precision),
        weights=(model.plan.weights or model.precision, other.plan.weights or other.precision),
    )


def divergence(logits: np.ndarray, other_logits: np.ndarray) -> tuple[float, float]:
    """The mean KL divergence of the rows, and the share of them whose likeliest token is the same."""
    divergences = []
    for row, other_row in zip(logits, other_logits, strict=True):
        first, second = _log_softmax(row), _log_softmax(other_row)
        divergences.append(np.exp(first) @ (first - second))
    return float(np.mean(divergences)), float(np.mean(logits.argmax(axis=1) == other_logits.argmax(axis=1)))


def scored_ids(model: Model, length: int) -> tuple[np.ndarray, str]:
    """Tokens to compare predictions on, and what they are."""
    if model.tokenizer is None:
        return random_ids(model, 1, length)[0], "random ids"
    return np.resize(model.tokenizer.encode(read_text(DATA / "prose.txt")), length), "tokens of prose"


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def _predictions(model: Model, other: Model) -> tuple[float | None, float | None, str]:
    """Until a window hides a key it changes nothing, so the positions before that would only dilute the mean."""
    models = model, other
    context = min(each.config.context for each in models)
    starts = [start for each in models if (start := _first_windowed_position(each))]
    first, last = min(starts, default=0), max(starts, default=0)
    length = min(context, last + min(map(_scored_tokens, models)))
    if last >= context:
        return None, None, f"a window first hides a key at position {last:,}, and the shorter context is {context:,}"
    emulated = [parameter_count(each.config) for each in models if _emulates_products(each)]
    if starts and length * max(emulated, default=0) > _MOST_EMULATED:
        return None, None, f"getting past the window takes {length:,} tokens, too many to emulate. Compare on cpu"

    ids, kind = scored_ids(model, length)
    scored = f"{length - first} {kind}" + (f", after the {first} that fit in the window" if first else "")
    return *divergence(model.logits(ids)[first:], other.logits(ids)[first:]), scored


def _scored_tokens(model: Model) -> int:
    if _emulates_products(model):
        return _SCORED_TOKENS["emulator"]
    return _SCORED_TOKENS["cpu with a kernel" if model.device == "cpu" and model.settings.chosen else model.device]


def _emulates_products(model: Model) -> bool:
    return model.device == "emulator" or (model.device == "cpu" and "matmul" in model.settings.chosen)


def _first_windowed_position(model: Model) -> int | None:
    """The first position that does not see every key before it, or None if the context has none."""
    plan = model.plan
    if plan.window is None or plan.window + plan.sinks + 1 >= model.config.context:
        return None
    return plan.window + plan.sinks + 1


def _live(model: Model, other: Model, batch: int, tokens: int, position: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(model.config.vocabulary, size=(batch, tokens), dtype=np.int32)
    prefill = _in_turns(model, other, lambda each: gpu().microseconds(lambda: each.forward(ids)))
    room = min(model.config.context, other.config.context) - position - 1
    steps = min(_CACHED_STEPS, room) if model.decoder().keeps_cache and other.decoder().keeps_cache else _STEPS
    sampling = {}
    if model.plan.draft or other.plan.draft:  # greedy text soon repeats itself, which flatters a draft
        steps, sampling = min(NEW_TOKENS, room), {"temperature": 0.8}
    decode = (
        _in_turns(model, other, lambda each: time_decode(each, 1, position, steps, **sampling)) if position else None
    )
    return {"prefill": prefill, "decode": decode, "origin": "live", "gpu": gpu().description}


def _in_turns(model: Model, other: Model, microseconds: Callable[[Model], float]) -> Speedup:
    """Each ratio is of two neighbours in time, so a clock that drifts moves both. They take turns to go first."""
    microseconds(model), microseconds(other)  # compiles, and warms up
    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[-1] and time.perf_counter() < deadline):
        if len(rounds) % 2:
            second = microseconds(other)
            rounds.append((microseconds(model), second))
        else:
            rounds.append((microseconds(model), microseconds(other)))
    ratio, spread = median_and_spread([first / second for first, second in rounds])
    first, second = (statistics.median(times) for times in zip(*rounds, strict=True))
    return Speedup(model_microseconds=first, other_microseconds=second, ratio=ratio, spread=spread)


def _without_gpu(model: Model, other: Model, batch: int, tokens: int, position: int) -> dict[str, Any]:
    """Both models' times come from one recording, or are both estimated. What a draft gains depends on the text."""
    if "cpu" in (model.device, other.device) or not position:
        return {}
    phases = comparable_times([model, other], batch, tokens, position)
    if model.plan.draft or other.plan.draft:
        phases.pop("decode", None)
    speedups = {
        name: Speedup(model_microseconds=mine, other_microseconds=theirs, ratio=mine / theirs, spread=None)
        for name, (first, second) in phases.items()
        if (mine := first.microseconds) and (theirs := second.microseconds)
    }
    if not (used := [time for pair in phases.values() for time in pair]):
        return {}
    origins = {time.origin for time in used}
    origin = origins.pop() if len(origins) == 1 else "modelled"
    return {**speedups, "origin": origin, "gpu": used[0].gpu, "stale": any(time.stale for time in used)}


_TIMED_TOKENS = 256  # as in the ablation


@dataclass(frozen=True, kw_only=True)
class Agreement:
    model: str
    device: str
    comparison: Comparison
    prompt: str
    texts: dict[str, str]  # each preset's greedy continuation


def agreement(model: Model, prompt: str, *, new_tokens: int = 24) -> Agreement:
    presets = {name: model.using(name) for name in ("baseline", "fastest")}
    texts = {name: each.generate(prompt, new_tokens, temperature=0).text for name, each in presets.items()}
    comparison = compare(*presets.values(), batch=1, tokens=_TIMED_TOKENS)
    return Agreement(model=model.name, device=model.device, comparison=comparison, prompt=prompt, texts=texts)
