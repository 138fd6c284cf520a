"""Where a figure comes from: this machine's GPU, else a recording, else an estimate.

The instruments show what it returns. A widget's reader chooses among `sources()` and the cards.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import TypeVar

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.estimator import checked_estimate, why_no_estimate
from gpt2lab.measure.estimate.probes import live_rates
from gpt2lab.measure.estimate.rates import PUBLISHED, Rates, published, published_for
from gpt2lab.measure.kernel.benchmark import live_ceilings, time_case
from gpt2lab.measure.kernel.case import Case, shipped
from gpt2lab.measure.kernel.traffic import traffic_many
from gpt2lab.measure.model_results import ModelTime, PhaseTime, Timeline
from gpt2lab.measure.modelled import RecordedModels, Workload, estimated_phase, weightless_model
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording
from gpt2lab.measure.recorded.store import load_recording, recordings
from gpt2lab.measure.results import Benchmark, Ceilings, Estimate, Traffic
from gpt2lab.measure.whole_model.phases import time_decode, time_prefill
from gpt2lab.measure.whole_model.timeline import model_named, timeline
from gpt2lab.model.model import Model, random_model, shapes_only
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import gpu, why_no_gpu
from gpt2lab.runtime.shapes import ShapeDevice

RecordingLike = Recording | str | os.PathLike[str] | None

_TOKENS, _POSITION, _STEPS = 1024, 256, 32
_SLOW_MICROSECONDS = 20_000  # a model whose matmul takes longer in prefill, and serves decode too, gets fewer steps

_Result = TypeVar("_Result")


class Source(ABC):
    """One GPU's figures. A ratio is never taken between two sources."""

    recording: Recording | None = None
    label: str

    @property
    @abstractmethod
    def ceilings(self) -> Ceilings: ...

    @abstractmethod
    def why_not(self, case: Case) -> str | None:
        """Why this source has no time for the kernel at that shape, or None if it has one."""

    @abstractmethod
    def time(self, case: Case) -> Benchmark: ...

    @abstractmethod
    def counted_traffic(self, cases: Mapping[str, Case]) -> dict[str, Traffic]:
        """Nsight Compute's counts, by the same labels. A recording leaves out those that it lacks."""

    @abstractmethod
    def model(self, like: Model | None = None) -> Model:
        """A model of the same sizes that this source can time, by default GPT-2 124M. Its weights do not matter."""

    @abstractmethod
    def time_model(self, model: Model) -> ModelTime: ...

    @abstractmethod
    def measured_time(self, model: Model) -> ModelTime | None:
        """Like `time_model`, but never modelled. A recording gives the ablation's sizes, or None."""

    @abstractmethod
    def timeline(self, name: str, phase: str, batch: int, tokens: int) -> Timeline:
        """Of GPT-2 124M with a preset, or with another name that `model_named` knows."""


class LiveSource(Source):
    """This machine's GPU."""

    def __init__(self) -> None:
        self.label = f"live, {gpu().description}"

    @property
    def ceilings(self) -> Ceilings:
        return live_ceilings()

    def why_not(self, case: Case) -> str | None:
        return why_not_on(case.variant, gpu())

    def time(self, case: Case) -> Benchmark:
        if reason := self.why_not(case):
            raise LabError(reason)
        return time_case(case)

    def counted_traffic(self, cases: Mapping[str, Case]) -> dict[str, Traffic]:
        return dict(zip(cases, traffic_many(list(cases.values())), strict=True))

    def model(self, like: Model | None = None) -> Model:
        if like and like.device == "cuda":
            return like.using("fastest", window=None, sinks=None, alignment=None)
        return _random_model(like.config if like else Config())

    def time_model(self, model: Model) -> ModelTime:
        """Prefill is one row of tokens, because a naive matmul takes seconds for four."""
        context = model.config.context
        tokens = min(context, _TOKENS)
        prefill = time_prefill(model, 1, tokens)
        steps = min(2 if prefill > _SLOW_MICROSECONDS and "matmul" in model.plan.decode else _STEPS, context // 4)
        decode = min(time_decode(model, 1, min(_POSITION, context // 2), steps) for _ in range(2))  # the first compiles
        prefill_time, decode_time = (PhaseTime(time, "live", gpu().description) for time in (prefill, decode))
        return ModelTime(prefill=prefill_time, decode=decode_time, batch=1, tokens=tokens, precision=model.precision)

    def measured_time(self, model: Model) -> ModelTime:
        return self.time_model(model)

    def timeline(self, name: str, phase: str, batch: int, tokens: int) -> Timeline:
        return timeline(model_named(self.model(), name), phase, batch=batch, tokens=tokens)


class RecordedSource(Source):
    recording: Recording

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.label = f"recorded, {recording.gpu} ({recording.path.name})"

    @property
    def ceilings(self) -> Ceilings:
        return self.recording.ceilings

    def why_not(self, case: Case) -> str | None:
        try:
            self.time(case)
        except NotRecordedError:
            return "Not recorded at this shape." if shipped(case.variant) else "Timing your own needs a GPU."
        return None

    def time(self, case: Case) -> Benchmark:
        return self.recording.benchmark(
            case.variant, shape=case.shape, precision=case.precision, l2=case.l2, alignment=case.alignment
        )

    def counted_traffic(self, cases: Mapping[str, Case]) -> dict[str, Traffic]:
        found = {}
        for label, case in cases.items():
            with suppress(NotRecordedError):
                found[label] = self.recording.traffic(case.variant, shape=case.shape, precision=case.precision)
        return found

    def model(self, like: Model | None = None) -> Model:
        return weightless_model(like.config if like else Config(), self.recording.architecture)

    def time_model(self, model: Model, batch: int = 4, tokens: int = _TOKENS, position: int | None = None) -> ModelTime:
        """By default at the sizes that the kernels were recorded at."""
        return _by_phase(self._time_phase, model, batch, tokens, position)

    def measured_time(self, model: Model) -> ModelTime | None:
        tokens = self.recording.ablation.tokens
        prefill, decode = (self._models.measured(model, Workload(phase, 1, tokens)) for phase in ("prefill", "decode"))
        if prefill is None or decode is None:
            return None
        return ModelTime(prefill=prefill, decode=decode, batch=1, tokens=tokens, precision=model.precision)

    def timeline(self, name: str, phase: str, batch: int, tokens: int) -> Timeline:
        if (name, phase) == ("graph", "prefill"):
            name = "fastest"  # the decoder plays no part in a prefill
        held, wanted = self.recording.timelines, f"{name} {phase} {batch}x{tokens}"
        if wanted not in held:
            known = ", ".join(held) or "none"
            raise NotRecordedError(f"The timeline {wanted!r} needs a GPU. The recording has: {known}.")
        return held[wanted]

    def _time_phase(self, model: Model, workload: Workload) -> PhaseTime:
        """A measured time always wins over a modelled one."""
        return self._models.measured(model, workload) or self._models.modelled(model, workload)

    @property
    def _models(self) -> RecordedModels:
        return _recorded_models(self.recording)


class EstimatedSource:
    """Any card's figures, for any kernel with a source. They are never in a ratio with measured ones."""

    def __init__(self, gpu: str = "H100") -> None:
        self.rates = rates_for(gpu)
        self.label = f"estimated, {self.rates.gpu}"

    def why_not(self, case: Case) -> str | None:
        return why_no_estimate(case, self.rates)

    def time(self, case: Case) -> Estimate:
        """Its `traffic` is at the same shape."""
        return checked_estimate(case, self.rates)

    def model(self, like: Model | None = None) -> Model:
        return shapes_only(like.config if like else Config(), ShapeDevice(self.rates.card))

    def time_model(self, model: Model, batch: int = 4, tokens: int = _TOKENS, position: int | None = None) -> ModelTime:
        """The sum of its kernels' estimates."""
        return _by_phase(partial(estimated_phase, rates=self.rates), model, batch, tokens, position)


def cards() -> list[str]:
    """Those that an estimate can be made for: the lab's own, and any other that has been recorded."""
    known = {rates_for(name).gpu for name in PUBLISHED}
    return [*PUBLISHED, *(each.gpu for each in _recorded_rates() if each.gpu not in known)]


def rates_for(gpu_name: str) -> Rates:
    """A card's recorded rates, or else its published ones. This machine's card is measured if it has neither."""
    if not isinstance(gpu_name, str) or not gpu_name.strip():
        raise LabError(f'A card is named by a str, such as "T4" or "H100", not by {gpu_name!r}.')
    with suppress(LabError):
        gpu_name = published(gpu_name).gpu
    names_it = re.compile(rf"\b{re.escape(gpu_name)}\b", re.IGNORECASE).search
    if found := next((each for each in _recorded_rates() if names_it(each.gpu)), None):
        return found
    is_own = gpu_name not in PUBLISHED and not why_no_gpu() and names_it(gpu().description)
    return live_rates() if is_own else published_for(gpu_name) or published(gpu_name)


def comparable_times(models: Sequence[Model], batch: int, tokens: int, position: int) -> dict[str, list[PhaseTime]]:
    """With no GPU, by phase: all the models' times from one recording, or else all their estimates for an H100."""
    candidates: list[RecordedSource | EstimatedSource] = [*recorded_sources(), EstimatedSource()]
    for source in candidates:
        times = [source.time_model(each, batch, tokens, position) for each in models]
        phases = {phase: [getattr(each, phase) for each in times] for phase in ("prefill", "decode")}
        if found := {phase: row for phase, row in phases.items() if all(each.microseconds for each in row)}:
            return found
    return {}


def sources() -> list[Source]:
    """All that this machine has, the preferred one first."""
    found = [*([] if why_no_gpu() else [LiveSource()]), *recorded_sources()]
    return found or [source_for(None)]  # which says why there is none


def recorded_sources() -> list[RecordedSource]:
    return [RecordedSource(recording) for recording in recordings()]


def source_for(recording: RecordingLike) -> Source:
    """The recording if one is named; else the GPU, or with none the preferred recording."""
    if recording is None and not why_no_gpu():
        return LiveSource()
    return RecordedSource(recording if isinstance(recording, Recording) else load_recording(recording))


def why_not_live(variant: Variant | None = None) -> str | None:
    """Why this machine cannot time the variant, or anything at all. None if it can."""
    return why_no_gpu() or (why_not_on(variant, gpu()) if variant else None)


def first_recorded(look_up: Callable[[Recording], _Result]) -> _Result | None:
    """A figure from the first recording that has it."""
    for recording in recordings():
        with suppress(NotRecordedError):
            return look_up(recording)
    return None


def recorded(
    look_up: Callable[[Recording], _Result], what: str, why_not_live: str, variant: Variant | None = None
) -> _Result:
    """The same, but a figure that no recording has is an error, which says why it cannot be measured here either."""
    reason = why_not_live.rstrip(".")
    if (found := first_recorded(look_up)) is None:
        if variant is not None and shipped(variant) is None:
            raise LabError(
                f"{variant.op}/{variant.name} is your own variant, so timing it needs a GPU, and {reason}. "
                "No recording holds this figure of it as it is now. `gpt2lab record --kernels FILE` makes one."
            )
        raise LabError(
            f"No recording holds {what}, so it needs a GPU, and {reason}. "
            "gpt2lab.measure.load_recording() shows what is recorded."
        )
    return found


def _by_phase(
    time: Callable[[Model, Workload], PhaseTime], model: Model, batch: int, tokens: int, position: int | None
) -> ModelTime:
    context = model.config.context
    tokens, position = min(tokens, context), position or min(_POSITION, context // 2)
    prefill, decode = time(model, Workload("prefill", batch, tokens)), time(model, Workload("decode", 1, position))
    return ModelTime(prefill=prefill, decode=decode, batch=batch, tokens=tokens, precision=model.precision)


def _recorded_rates() -> Iterator[Rates]:
    for recording in recordings():
        with suppress(NotRecordedError):
            yield recording.rates


@lru_cache(maxsize=8)
def _recorded_models(recording: Recording) -> RecordedModels:
    return RecordedModels(recording)


@cache
def _random_model(config: Config) -> Model:
    return random_model(config, device="cuda")
