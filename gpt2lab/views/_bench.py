"""Where a view's times come from: this machine's GPU, or one recording. Two benches never meet in a ratio."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab.measure._ablation import Ablation
from gpt2lab.measure._benchmark import Benchmark, time_trial
from gpt2lab.measure._ceilings import Ceilings, live_ceilings
from gpt2lab.measure._modelled import modelled_times
from gpt2lab.measure._recording import NotRecordedError, Recording
from gpt2lab.measure._recordings import load_recording, recordings
from gpt2lab.measure._trial import Trial
from gpt2lab.measure._workloads import time_decode, time_prefill
from gpt2lab.model._checkpoint import Checkpoint
from gpt2lab.model._config import Config
from gpt2lab.model._load import random_model
from gpt2lab.model._model import Model
from gpt2lab.model._plan import Plan
from gpt2lab.model._settings import Settings
from gpt2lab.model._tensors import tensor_shapes
from gpt2lab.model._weights import Weights
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._devices import gpu, why_no_gpu
from gpt2lab.runtime._emulated import Emulator
from gpt2lab.runtime._target import TARGETS

RecordingLike = Recording | str | os.PathLike[str] | None

_POSITION, _STEPS = 256, 32
_SLOW_MICROSECONDS = 20_000  # a model whose matmul takes longer in prefill, and serves decode too, gets fewer steps


@dataclass(frozen=True, kw_only=True)
class ModelTime:
    """A whole model's prefill of `batch` x `tokens`, and one step of its decode at batch 1."""

    prefill_microseconds: float
    decode_microseconds: float | None
    batch: int
    tokens: int
    gpu: str
    origin: str  # "live", "recorded", or "modelled": a sum of recorded kernel times
    decode_origin: str | None = None  # if it is another
    stale: bool = False


class Bench:
    """This machine's GPU."""

    recording: Recording | None = None

    @property
    def label(self) -> str:
        return f"live, {gpu().description}"

    @property
    def ceilings(self) -> Ceilings:
        return live_ceilings()

    def why_not(self, variant: Variant) -> str | None:
        return why_not_on(variant, gpu())

    def offers(self, trial: Trial) -> bool:
        return True

    def time(self, trial: Trial) -> Benchmark:
        if reason := self.why_not(trial.variant):
            raise LabError(reason)
        return time_trial(trial)

    def model(self, like: Model | None = None) -> Model:
        """A model that this bench can time. A time does not depend on the weights' values, so they may be random."""
        if like and like.device == "cuda":
            return like.using("fastest", window=None, sinks=None, alignment=None)
        return _random_model(like.config if like else Config())

    def time_model(self, model: Model) -> ModelTime:
        """One row of tokens, because a naive matmul takes seconds for four."""
        tokens = model.config.context
        prefill = time_prefill(model, 1, min(tokens, 1024))
        steps = min(2 if prefill > _SLOW_MICROSECONDS and "matmul" in model.plan.decode else _STEPS, tokens // 4)
        decode = min(time_decode(model, 1, min(_POSITION, tokens // 2), steps) for _ in range(2))  # the first compiles
        return ModelTime(
            prefill_microseconds=prefill,
            decode_microseconds=decode,
            batch=1,
            tokens=min(tokens, 1024),
            gpu=gpu().description,
            origin="live",
        )


class RecordedBench(Bench):
    recording: Recording

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    @property
    def label(self) -> str:
        return f"recorded, {self.recording.gpu} ({self.recording.path.name})"

    @property
    def ceilings(self) -> Ceilings:
        return self.recording.ceilings

    def why_not(self, variant: Variant) -> str | None:
        return None

    def offers(self, trial: Trial) -> bool:
        try:
            return bool(self.time(trial))
        except NotRecordedError:
            return False

    def time(self, trial: Trial) -> Benchmark:
        return self.recording.benchmark(trial.variant, shape=trial.shape, precision=trial.precision)

    def model(self, like: Model | None = None) -> Model:
        return self._outline(like.config if like else Config())

    def time_model(self, model: Model) -> ModelTime:
        """At the sizes that the kernels were recorded at.

        A matmul's time for 4,096 rows says little about a decode step's few, so a model that decodes with its matmul
        has a decode time only if the ablation ran that very model. Nor is the megakernel a sum of kernels.
        """
        tokens = min(model.config.context, 1024)
        softmax = model._planner.kernel("softmax", {}) if "softmax" in model.plan.prefill else None
        summed = model.using(softmax="naive") if softmax else model
        times = modelled_times(summed, self.recording, 4, tokens, min(_POSITION, tokens // 2))
        if times is None:
            raise NotRecordedError(
                "The recording lacks a kernel or the alignment of this model, so its time needs a GPU."
            )
        time = ModelTime(
            prefill_microseconds=times[0],
            decode_microseconds=times[1],
            batch=4,
            tokens=tokens,
            gpu=self.recording.gpu,
            origin="modelled",
            stale=times[2],
        )
        if softmax and softmax.name != "naive":
            time = self._with_softmax(time, summed, softmax)
        if model.plan.decoder == "megakernel":
            ran = self._megakernel_time(model)
        elif "matmul" in model.plan.decode:
            ran = self.ablated_time(model)
        else:
            return time
        decode, stale = (ran.decode_microseconds, time.stale or ran.stale) if ran else (None, time.stale)
        return replace(time, decode_microseconds=decode, decode_origin="recorded", stale=stale)

    def ablated_time(self, model: Model) -> ModelTime | None:
        """As the recorded ablation measured it, if that ran a model with the same plan."""
        wanted = model.config, model.plan
        return next((time for plan, time in self._ablated if plan == wanted), None)

    def _megakernel_time(self, model: Model) -> ModelTime | None:
        """The prompt's kernels make no difference to it, so it is that of `fastest` with the same mask."""
        return self.ablated_time(model.using("fastest", precision="float16", alignment=None))

    @cached_property
    def _ablated(self) -> list[tuple[tuple[Config, Plan], ModelTime]]:
        try:
            result = self.recording.ablation
        except NotRecordedError:
            return []
        whole = self._outline(result.config)
        labels: dict[str, Any] = {"batch": 1, "tokens": result.tokens, "gpu": result.gpu, "stale": result.stale}
        found = []
        for preset, changes, prefill, decode in _whole_times(result):
            time = ModelTime(prefill_microseconds=prefill, decode_microseconds=decode, origin="recorded", **labels)
            with suppress(LabError):  # of a variant that has since gone
                found.append(((result.config, whole.using(preset, **changes).plan), time))
        return found

    def _outline(self, config: Config) -> Model:
        weights = _Outline(Checkpoint("outline", config, {}, None), _AnyGpu(self.recording))
        return Model(weights, Settings("float16"))

    def _with_softmax(self, time: ModelTime, model: Model, softmax: Variant) -> ModelTime:
        """Naive attention was recorded with the naive softmax inside it, so take off what another one saves."""
        naive = model._planner.chosen["softmax"]
        before, after = (self.recording.benchmark(each, precision=model.precision) for each in (naive, softmax))
        scores = model.config.layers * model.config.heads * time.batch * time.tokens**2
        saved = (before.microseconds - after.microseconds) * scores / (before.shape["H"] * before.shape["T"] ** 2)
        return replace(time, prefill_microseconds=time.prefill_microseconds - saved, stale=time.stale or after.stale)


def _whole_times(result: Ablation) -> list[tuple[str, dict[str, Any], float, float]]:
    """Each model's preset, changes, and microseconds of prefill and decode. A pair's follow from its base's."""
    groups = {"baseline": (result.baseline, *result.alone), "fastest": (result.fastest, *result.removed)}
    found = []
    for preset, effects in groups.items():
        for each in effects:
            # `fastest` had the graph where a recording is older than the megakernel.
            ran = {"decoder": each.decoder} if preset == "fastest" and each.decoder != "megakernel" else {}
            if each.prefill_microseconds and each.decode_microseconds:
                found.append((preset, each.changes | ran, each.prefill_microseconds, each.decode_microseconds))
    return found + [
        (preset, pair.base | pair.first | pair.second, prefill / pair.prefill_speedup, decode / pair.decode_speedup)
        for pair in result.pairs
        for preset, changes, prefill, decode in found
        if (preset, changes) == ("baseline", pair.base) and pair.prefill_speedup and pair.decode_speedup
    ]


def benches() -> list[Bench]:
    """All that this machine has, the preferred one first."""
    found = [*([] if why_no_gpu() else [Bench()]), *map(RecordedBench, recordings())]
    return found or [bench_for(None)]  # which says why there is none


def bench_for(recording: RecordingLike) -> Bench:
    """The recording if one is named; else the GPU, or with none the preferred recording."""
    if recording is None and not why_no_gpu():
        return Bench()
    return RecordedBench(recording if isinstance(recording, Recording) else load_recording(recording))


def origin(results: Iterable[Any]) -> str:
    """Such as "recorded, NVIDIA H100; stale: tiled", of results that have an `origin`, a `gpu` and `stale`."""
    results = list(results)
    by_gpu = {each.gpu: dict.fromkeys(one.origin for one in results if one.gpu == each.gpu) for each in results}
    places = [", ".join(filter(None, [" and ".join(origins), card])) for card, origins in by_gpu.items()]
    stale = dict.fromkeys(getattr(each, "variant", "a kernel") for each in results if each.stale)
    changed = ", ".join(stale) if len(stale) <= 2 else f"{len(stale)} kernels"
    return "; ".join(places) + (f"; stale: {changed} changed since" if stale else "")


class _AnyGpu(Emulator):
    """Lets a plan hold cuBLAS and graphs. Nothing is ever launched on it."""

    name = "cuda"
    has_graphs = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.capability = int("".join(filter(str.isdigit, recording.architecture)) or self.capability)
        # With Hopper's room, `fastest` takes the kernels made to overlap, which an older recording has no times of.
        if self.capability == 90 and any(each.variant == "normed" for each in recording.benchmarks):
            card = TARGETS["sm_90a"]
            self.shared_bytes = card.shared_bytes - card.reserved_shared_bytes
        elif self.capability == 90:
            self.capability = 89  # nor of Hopper's own, so its `fastest` is that of the cards before


class _Outline(Weights):
    """The weights' shapes, with no memory behind them: enough to list a model's launches."""

    def in_precision(self, precision: str) -> Mapping[str, Array]:
        config = self.checkpoint.config
        head = config.padded_vocabulary, config.width
        shapes = {**dict(tensor_shapes(config)), "head.weight": head, "head.bias": head[:1]}
        return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}


@cache
def _random_model(config: Config) -> Model:
    return random_model(config, device="cuda")
