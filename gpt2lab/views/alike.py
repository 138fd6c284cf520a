"""Times that may stand on one scale: all measured on one card, or else all estimated for it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.measure.model_results import ModelTime, PhaseTime
from gpt2lab.measure.modelled import Workload, estimated_phase
from gpt2lab.measure.recorded.recording import NotRecordedError
from gpt2lab.measure.results import Benchmark, Estimate
from gpt2lab.measure.sources import EstimatedSource, RecordedSource, Source
from gpt2lab.model.model import Model
from gpt2lab.ops.catalogue import variants
from gpt2lab.runtime.detection import gpu

AnySource = Source | EstimatedSource
Time = Benchmark | Estimate
ModelOn = Callable[[AnySource], Model]  # the same settings, planned for a source's card

_BATCH, _TOKENS, _POSITION = 4, 1024, 256

_Result = TypeVar("_Result")


def estimates_for(source: AnySource) -> EstimatedSource:
    """For the same card, or where the lab has no rates under its name, for its architecture."""
    if isinstance(source, EstimatedSource):
        return source
    try:
        return EstimatedSource((source.recording or source.ceilings).gpu)
    except LabError:
        return EstimatedSource((source.recording or gpu()).architecture)


class Memory:
    """What a widget has worked out, so that a second visit is instant. `say` tells the reader of a first one."""

    def __init__(self, say: Callable[[str], None] = lambda doing: None) -> None:
        self.say = say
        self._known: dict[tuple[Any, ...], Any] = {}

    def once(self, key: tuple[Any, ...], work: Callable[[], _Result], doing: str = "") -> _Result:
        if key not in self._known:
            if doing:
                self.say(f"{doing}...")
            self._known[key] = work()
        return self._known[key]

    def estimates(self, source: AnySource) -> EstimatedSource:
        return self.once(("estimates", source), lambda: estimates_for(source))

    def source_of_all(self, source: AnySource, cases: Sequence[Case]) -> AnySource:
        """The source itself, unless it is a recording that lacks one of these times."""
        lacks = isinstance(source, RecordedSource) and any(map(source.why_not, cases))
        return self.estimates(source) if lacks else source

    def time(self, source: AnySource, name: str, case: Case) -> Time:
        """`name` tells the case from another with the same variant's name."""

        def attempt() -> Time | LabError:
            try:
                return source.time(case)
            except LabError as error:  # a failed check takes as long as a passed one
                return error

        doing = "Estimating" if isinstance(source, EstimatedSource) else "Checking and timing"
        if isinstance(outcome := self.once(("time", source, name, str(case)), attempt, f"{doing} {name}"), LabError):
            raise outcome
        return outcome

    def model_times(
        self, source: AnySource, models: Mapping[str, ModelOn], *, estimate: bool = True
    ) -> dict[str, ModelTime]:
        """By the same names, each of which stands for one model for good.

        A phase that a recording lacks for one of the models is estimated for them all, unless `estimate` is off.
        """
        if isinstance(source, EstimatedSource):
            times = {name: _untimed(make(source)) for name, make in models.items()}
        else:
            times = self._measured(source, models)
        if isinstance(source, RecordedSource) and not _complete(times, "prefill"):
            with suppress(NotRecordedError):  # the ablation timed many models, on a shorter prompt
                shorter = self._measured(source, models, 1, source.recording.ablation.tokens)
                times = shorter if _complete(shorter, "prefill") else times
        for phase in "prefill", "decode":
            if estimate and isinstance(source, RecordedSource | EstimatedSource) and not _complete(times, phase):
                times = self._with_estimates(self.estimates(source), models, times, phase)
        return times

    def _measured(self, source: Source, models: Mapping[str, ModelOn], *sizes: int) -> dict[str, ModelTime]:
        def time(name: str) -> ModelTime:
            return source.time_model(models[name](source), *sizes)

        return {
            name: self.once(("model", source, name, sizes), partial(time, name), "Timing the model") for name in models
        }

    def _with_estimates(
        self, source: EstimatedSource, models: Mapping[str, ModelOn], times: dict[str, ModelTime], phase: str
    ) -> dict[str, ModelTime]:
        """Unless that leaves no more of them with a time than there are."""
        planned = {name: make(source) for name, make in models.items()}

        def estimate(name: str) -> PhaseTime:
            model, time = planned[name], times[name]
            if phase == "prefill":
                return estimated_phase(model, Workload(phase, time.batch, time.tokens), source.rates)
            model = model.using(decoder="graph") if model.decoder().persistent else model
            return estimated_phase(model, Workload(phase, 1, min(_POSITION, model.config.context // 2)), source.rates)

        estimated = {}
        if 0 < _count(times, phase) >= sum(_has_sources(model, phase) for model in planned.values()):
            return times
        for number, (name, time) in enumerate(times.items(), 1):
            doing = f"Estimating each kernel of the model's {phase} ({number} of {len(times)})"
            found: Any = self.once((phase, source, name), partial(estimate, name), doing)
            estimated[name] = replace(time, **{phase: found})
        return times if 0 < _count(times, phase) >= _count(estimated, phase) else estimated


def _untimed(model: Model) -> ModelTime:
    none, tokens = PhaseTime(None, "estimated", ""), min(_TOKENS, model.config.context)
    return ModelTime(prefill=none, decode=none, batch=_BATCH, tokens=tokens, precision=model.precision)


def _has_sources(model: Model, phase: str) -> bool:
    """A library's kernel has none to estimate from."""
    libraries = {(each.op, each.name) for each in variants() if each.source is None}
    return not libraries.intersection(getattr(model.plan, phase).items())


def _count(times: Mapping[str, ModelTime], phase: str) -> int:
    return sum(bool(getattr(each, phase).microseconds) for each in times.values())


def _complete(times: Mapping[str, ModelTime], phase: str) -> bool:
    return _count(times, phase) == len(times)
