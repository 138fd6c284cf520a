"""A whole model's time with no GPU: as it was recorded, modelled from its kernels' recorded times, or estimated.

A modelled time is that of the most similar model that was measured, with the kernels in which the two differ exchanged.
Failing that, it is the sum of all its kernels. Where a sum would mislead, there is no time, and the result says why.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.estimator import checked_estimate
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.case import Case, shipped
from gpt2lab.measure.model_results import Ablation, PhaseTime
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording
from gpt2lab.measure.results import Benchmark
from gpt2lab.measure.whole_model.timeline import model_named
from gpt2lab.model.model import Model, shapes_only
from gpt2lab.model.planner import Decoder
from gpt2lab.ops.catalogue import OPS, op_of
from gpt2lab.ops.variant import Shape
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.program import OpUse, Program
from gpt2lab.runtime.shapes import ShapeDevice

_HOST_MICROSECONDS = 5  # for Python to launch a kernel


class Workload(NamedTuple):
    phase: str  # "prefill" of `tokens` tokens, or one step of "decode" after that many
    batch: int
    tokens: int


class _Use(NamedTuple):
    """One kernel of a model, at one shape."""

    op: str
    variant: str
    settings: tuple[tuple[str, int], ...]
    shape: tuple[tuple[str, Any], ...]


@dataclass
class _Run:
    """A model at a workload, and its time if that was measured."""

    model: Model
    workload: Workload
    time: PhaseTime | None = None

    @cached_property
    def decoder(self) -> Decoder | None:
        return self.model.decoder() if self.workload.phase == "decode" else None

    @property
    def host_microseconds(self) -> float:
        """What Python takes to launch a decode step that is no graph."""
        return _HOST_MICROSECONDS * len(self.program.steps) if self.decoder and not self.decoder.replays_graph else 0

    @cached_property
    def launching(self) -> tuple[object, ...]:
        """What decides the time between the kernels, which no benchmark shows."""
        overlap = self.model.planner.overlap and not (self.decoder and self.decoder.persistent)
        return self.model.config, self.workload, self.decoder, overlap

    @cached_property
    def program(self) -> Program:
        phase, batch, tokens = self.workload
        model = self.model.without_weights()
        return model.prefill_program(batch, tokens) if phase == "prefill" else model.step_program(batch, tokens)

    def shape_of(self, use: OpUse) -> dict[str, Any]:
        """That of a benchmark that does the same work: its cache is full, and it has sinks only with a window."""
        shape = dict(use.shape)
        if use.op == "decode_attention" and self.workload.phase == "decode":
            shape["S"] = self.workload.tokens
        return shape | ({"sinks": 0} if "sinks" in shape and shape["window"] is None else {})

    @cached_property
    def uses(self) -> Counter[_Use]:
        uses = Counter[_Use]()
        for use in self.program.uses:
            op, variant, shape = use.op, use.variant, self.shape_of(use)
            if variant is None or shipped(variant) is None:
                raise NotRecordedError(f"This model's {op} is not a shipped kernel, so no recording has it.")
            uses[_Use(op, variant.name, tuple(variant.settings.items()), tuple(shape.items()))] += 1
        return uses

    @cached_property
    def spares_l2(self) -> bool:
        return any(use.variant and use.variant.spares_l2 for use in self.program.uses)

    def refuse_if_no_sum(self) -> None:
        if self.decoder and self.model.plan.draft:
            raise NotRecordedError("What a draft gains depends on the text, so its time needs a GPU.")
        if self.decoder and self.decoder.persistent:
            raise NotRecordedError(
                "This megakernel was not recorded, and is no sum of kernels. Choose the decoder graph."
            )
        if any(step.label.startswith("unpack") for step in self.program.steps):
            raise NotRecordedError("Converting quantized weights is no op of its own, so this time needs a GPU.")

    def does_the_same_as(self, other: "_Run") -> bool:
        def settings(model: Model) -> tuple[object, ...]:
            planner = model.planner
            return planner.precision, _mask({"window": planner.window, "sinks": planner.sinks}), planner.alignment

        alike = self.launching == other.launching and settings(self.model) == settings(other.model)
        return alike and self.uses == other.uses


def weightless_model(config: Config, architecture: str) -> Model:
    """A model that plans as it would on a card of that architecture, and that runs nothing.

    A card that the lab has no table for gets the limits of the last one before it.
    """
    capability = int("".join(filter(str.isdigit, architecture)) or 0)
    earlier = [card for card in CARDS.values() if card.capability <= capability]
    card = replace(earlier[-1], architecture=architecture, capability=capability) if earlier else architecture
    return shapes_only(config, ShapeDevice(card))


class RecordedModels:
    """The whole-model times that one recording holds or implies."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._benchmarks = [each for each in recording.benchmarks if each.alignment is None]
        self._measured = [*self._ablation_runs(), *self._timeline_runs()]

    def measured(self, model: Model, workload: Workload) -> PhaseTime | None:
        """The time of that very model, or else of one that launches the same kernels in this phase."""
        run = _Run(model, workload)
        if run.decoder and model.plan.draft:
            return None
        try:
            same = [each for each in self._measured if run.does_the_same_as(each)]
        except NotRecordedError:
            return None
        plan = model.plan if len(same) > 1 else None
        return next((each.time for each in same if plan and each.model.plan == plan), same[0].time if same else None)

    def modelled(self, model: Model, workload: Workload) -> PhaseTime:
        """It never draws on a measurement of this same model, so the two can be held against each other."""
        run, gpu = _Run(model, workload), self._recording.gpu
        try:
            if model.planner.alignment is not None:
                raise NotRecordedError("No model was recorded with this alignment.")
            run.refuse_if_no_sum()
            time, stale = next(self._by_exchange(run), None) or self._sum(run.uses, model.precision)
            if time < 2 * run.host_microseconds:
                raise NotRecordedError(
                    "Python's launches bound this step, which no sum shows. Choose the decoder graph."
                )
        except NotRecordedError as error:
            return PhaseTime(None, "modelled", gpu, why_none=str(error))
        return PhaseTime(time, "modelled", gpu, stale)

    def all_measured(self) -> list[tuple[Model, Workload, PhaseTime]]:
        return [(run.model, run.workload, run.time) for run in self._measured if run.time]

    def _by_exchange(self, run: _Run) -> Iterator[tuple[float, bool]]:
        """From each other measured model that launches its kernels as this one does, the most similar first.

        The kernels that stay are taken to keep their times, so the two models must also leave the same in L2.
        """
        precision, like = run.model.precision, (run.launching, run.model.planner.precision)
        alike = [each for each in self._measured if (each.launching, each.model.planner.precision) == like]
        alike = [each for each in alike if each.spares_l2 == run.spares_l2]
        for other in sorted(alike, key=lambda each: (each.uses - run.uses).total()):
            with suppress(NotRecordedError):
                added, stale = self._sum(run.uses - other.uses, precision)
                removed, also_stale = self._sum(other.uses - run.uses, precision)
                assert other.time and other.time.microseconds
                time = other.time.microseconds + added - removed
                is_swamped = removed >= time  # by the errors of what is removed
                if not is_swamped and not run.does_the_same_as(other):
                    yield time, stale or also_stale or other.time.stale

    def _sum(self, uses: Counter[_Use], precision: str) -> tuple[float, bool]:
        """The microseconds, and whether any of them are stale."""
        total, stale = 0.0, False
        for use, count in uses.items():
            benchmark = self._benchmark(use, precision)
            total, stale = total + count * benchmark.microseconds, stale or benchmark.stale
            if use.op == "softmax":  # the attention that runs it was recorded with the first softmax inside
                first = OPS[use.op].variants[0]
                inside = use._replace(variant=first.name, settings=tuple(first.settings.items()))
                total -= count * self._benchmark(inside, precision).microseconds
        return total, stale

    def _benchmark(self, use: _Use, precision: str) -> Benchmark:
        """At the same sizes and with the same mask. It may lack a fused neighbour, which costs little."""
        op, shape = OPS[use.op], dict(use.shape)

        def work(of: Shape) -> tuple[object, ...]:
            return *(of[size] for size in op.sizes), _mask(of), of.get("BITS")

        wanted = use.op, use.variant, dict(use.settings), precision
        own = [each for each in self._benchmarks if (each.op, each.variant, each.settings, each.precision) == wanted]
        alike = [each for each in own if work(each.shape) == work(shape)]
        if not alike:
            raise NotRecordedError(f"{use.op}/{use.variant} was not recorded in {precision} at {op.describe(shape)}.")
        return min(alike, key=lambda each: sum(shape.get(name) != each.shape.get(name) for name in op.options))

    def _ablation_runs(self) -> Iterator[_Run]:
        try:
            result = self._recording.ablation
        except NotRecordedError:
            return
        whole = weightless_model(result.config, self._recording.architecture)
        for preset, changes, *times in _ablation_times(result):
            with suppress(LabError):  # it names a variant that the lab no longer has
                model = whole.using(preset, **changes)
                for phase, microseconds in zip(("prefill", "decode"), times, strict=True):
                    time = PhaseTime(microseconds, "recorded", result.gpu, result.stale)
                    yield _Run(model, Workload(phase, 1, result.tokens), time)

    def _timeline_runs(self) -> Iterator[_Run]:
        """Prefill only: a decode step's timeline leaves out the host's share, which the ablation includes."""
        whole = weightless_model(Config(), self._recording.architecture)
        for key, each in self._recording.timelines.items():
            if each.phase == "prefill":
                with suppress(LabError):
                    time = PhaseTime(each.microseconds, "recorded", each.gpu, each.stale)
                    yield _Run(model_named(whole, key.split()[0]), Workload(each.phase, each.batch, each.tokens), time)


def _mask(shape: Shape) -> tuple[int, int] | None:
    """Sinks change nothing unless there is a window."""
    return None if shape.get("window") is None else (shape["window"], shape["sinks"])


def estimated_phase(model: Model, workload: Workload, rates: Rates) -> PhaseTime:
    """The sum of the kernels' estimates, as if none overlapped. A step that Python launches takes at least its time."""
    run = _Run(model, workload)
    try:
        run.refuse_if_no_sum()
        uses = Counter((use.variant, tuple(run.shape_of(use).items())) for use in run.program.uses)
        total = 0.0
        for (variant, shape), count in uses.items():
            op = op_of(variant)
            case = Case(variant, dict(shape), model.precision, model.planner.alignment, "cold" if op.cold else "warm")
            total += count * checked_estimate(case, rates).microseconds
            if op.name == "softmax":  # the estimate of the attention that runs it has the first softmax inside
                total -= count * checked_estimate(replace(case, variant=op.variants[0]), rates).microseconds
    except LabError as error:
        return PhaseTime(None, "estimated", rates.gpu, why_none=str(error))
    return PhaseTime(max(total, run.host_microseconds), "estimated", rates.gpu)


def _ablation_times(result: Ablation) -> list[tuple[str, dict[str, Any], float, float]]:
    """Each model's preset, changes, and microseconds of prefill and decode. A pair's follow from its base's."""
    groups = {"fastest": (result.fastest, *result.removed), "baseline": (result.baseline, *result.alone)}
    found = [
        (preset, each.changes, each.prefill_microseconds, each.decode_microseconds)
        for preset, effects in groups.items()
        for each in effects
        if each.prefill_microseconds and each.decode_microseconds
    ]
    return found + [
        (preset, pair.base | pair.first | pair.second, prefill / pair.prefill_speedup, decode / pair.decode_speedup)
        for pair in result.pairs
        for preset, changes, prefill, decode in found
        if (preset, changes) == ("baseline", pair.base) and pair.prefill_speedup and pair.decode_speedup
    ]
