"""A whole model's time from a recording: as it was measured, or modelled from the times of its kernels.

A modelled time is the sum of the kernels' recorded times, corrected by what that sum misses in the most similar model
that was measured. Where a sum would mislead, there is no time, and the result says why.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import shipped
from gpt2lab.measure.model_results import Ablation, PhaseTime
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording
from gpt2lab.measure.results import Benchmark
from gpt2lab.measure.whole_model.timeline import model_named
from gpt2lab.model.model import Model, shapes_only
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import PRECISIONS, Shape
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.shapes import ShapeDevice

_ROW_SIZES = "B", "T", "M"  # they decide whether a kernel fills the GPU, so a time is never scaled along them
_LEAST_SCALE = 1 / 4  # with less work than this share of a benchmark's, a kernel is bound by something else
_ELEMENTWISE = "embed", "gelu", "residual"  # on a single row, these take no longer than any launch does
_HOST_MICROSECONDS = 10  # Python launches a kernel in about half of this, so shorter ones leave the GPU waiting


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


_KernelTimes = dict[_Use, tuple[float, bool]]  # the microseconds of all its launches, and whether they are stale


@dataclass
class _Run:
    """A model at a workload, and its time if that was measured."""

    model: Model
    workload: Workload
    time: PhaseTime | None = None

    @cached_property
    def launching(self) -> tuple[object, ...]:
        """What decides the time between the kernels, which no benchmark shows."""
        decoder = self.model.decoder() if self.workload.phase == "decode" else None
        overlap = self.model.planner.overlap and not (decoder and decoder.persistent)
        return self.model.config, self.workload, decoder, overlap

    @cached_property
    def uses(self) -> Counter[_Use]:
        phase, batch, tokens = self.workload
        model = self.model.without_weights()
        program = model.prefill_program(batch, tokens) if phase == "prefill" else model.step_program(batch, tokens)
        uses = Counter[_Use]()
        for use in program.uses:
            op, variant, shape = use.op, use.variant, use.shape
            if variant is None or shipped(variant) is None:
                raise NotRecordedError(f"This model's {op} is not a shipped kernel, so its time needs a GPU.")
            uses[_Use(op, variant.name, tuple(variant.settings.items()), tuple(shape.items()))] += 1
        return uses

    def does_the_same_as(self, other: "_Run") -> bool:
        def settings(model: Model) -> tuple[object, ...]:
            return model.precision, model.planner.window, model.planner.sinks, model.planner.alignment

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
        self._launch_microseconds = min((each.microseconds for each in self._benchmarks), default=0)
        self._measured = [*self._ablation_runs(), *self._timeline_runs()]

    def measured(self, model: Model, workload: Workload) -> PhaseTime | None:
        """The time of that very model, or else of one that launches the same kernels in this phase."""
        run = _Run(model, workload)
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
            times = self._kernel_times(run)
        except NotRecordedError as error:
            return PhaseTime(None, "modelled", gpu, why_none=str(error))
        total, stale = _total(times), any(stale for _, stale in times.values())
        if references := list(self._references(run)):
            measured, others = min(references, key=lambda each: _difference(times, each[1]))
            missed = (measured.microseconds or 0) - _total(others)
            most = self._launch_microseconds * run.uses.total()  # more than this is due to the reference's own kernels
            total += max(-min(most, total / 2), min(missed, most))
            stale |= measured.stale
        return PhaseTime(total, "modelled", gpu, stale)

    def all_measured(self) -> list[tuple[Model, Workload, PhaseTime]]:
        return [(run.model, run.workload, run.time) for run in self._measured if run.time]

    def _references(self, run: _Run) -> Iterator[tuple[PhaseTime, _KernelTimes]]:
        """The other measured models that launch their kernels as this one does, with their kernels' times."""
        for each in self._measured:
            if each.time and each.launching == run.launching and not run.does_the_same_as(each):
                with suppress(NotRecordedError):
                    yield each.time, self._kernel_times(each)

    def _kernel_times(self, run: _Run) -> _KernelTimes:
        model = run.model
        decoder = model.decoder() if run.workload.phase == "decode" else None
        if model.planner.alignment is not None:
            raise NotRecordedError("No model was recorded with this alignment, so its time needs a GPU.")
        if decoder and decoder.persistent:
            raise NotRecordedError(
                "This megakernel was not recorded, and is no sum of kernels. Choose the decoder graph."
            )
        if decoder and any(use.op == "matmul" for use in run.uses):
            raise NotRecordedError("A decode step that uses matmul cannot be modelled. Choose a matvec.")
        times = {}
        for use, count in run.uses.items():
            microseconds, stale = self._kernel_time(use, model.precision)
            if use.op == "softmax":  # the attention that runs it was recorded with the first softmax inside
                first = OPS[use.op].variants[0]
                inside = use._replace(variant=first.name, settings=tuple(first.settings.items()))
                microseconds -= self._kernel_time(inside, model.precision)[0]
            times[use] = count * microseconds, stale
        if decoder and not decoder.replays_graph and _total(times) < _HOST_MICROSECONDS * run.uses.total():
            raise NotRecordedError("Python's launches bound this step, which no sum shows. Choose the decoder graph.")
        return times

    def _kernel_time(self, use: _Use, precision: str) -> tuple[float, bool]:
        """From the nearest benchmark that the same thing bounds. Only the time beyond a bare launch is scaled."""
        op, shape = OPS[use.op], dict(use.shape)
        wanted = use.op, use.variant, dict(use.settings), precision
        own = [each for each in self._benchmarks if (each.op, each.variant, each.settings, each.precision) == wanted]
        launch = self._launch_microseconds

        def work(of: Shape) -> int:
            itemsize = PRECISIONS[precision].activations.itemsize
            return op.flops(of) if op.name in ("matmul", "attention") else op.least_bytes(of, itemsize)

        def is_alike(other: Shape) -> bool:
            same_rows = all(shape[size] == other[size] for size in op.sizes if size in _ROW_SIZES)
            return same_rows and _mask(shape) == _mask(other) and work(shape) >= _LEAST_SCALE * work(other)

        def distance(each: Benchmark) -> tuple[float, int]:
            sizes = sum(abs(math.log(shape[size] / each.shape[size])) for size in op.sizes)
            return sizes, sum(shape.get(name) != each.shape.get(name) for name in op.options)

        if nearest := min((each for each in own if is_alike(each.shape)), key=distance, default=None):
            return launch + (nearest.microseconds - launch) * work(shape) / work(nearest.shape), nearest.stale
        if use.op in _ELEMENTWISE and any(each.microseconds * work(shape) < launch * work(each.shape) for each in own):
            return launch, False
        raise NotRecordedError(f"{use.op}/{use.variant} was not recorded in {precision} near {op.describe(shape)}.")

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


def _total(times: _KernelTimes) -> float:
    return sum(microseconds for microseconds, _ in times.values())


def _difference(first: _KernelTimes, second: _KernelTimes) -> float:
    """The microseconds of the kernels that only one of two models runs."""
    return sum(abs((first | second)[use][0]) for use in first.keys() ^ second.keys())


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
