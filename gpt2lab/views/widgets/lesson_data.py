"""The data behind `compare`: some variants' times, traffic and worth to the whole model, each measured once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import roofline
from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for, changed_settings, shipped
from gpt2lab.measure.kernel.nsight import NsightError
from gpt2lab.measure.model_results import ModelTime
from gpt2lab.measure.results import Benchmark, Estimate, Traffic
from gpt2lab.measure.sources import EstimatedSource, RecordedSource, recorded_sources
from gpt2lab.model.model import Model
from gpt2lab.model.planner import MODEL_OPS
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.variant import PRECISIONS, Variant
from gpt2lab.views.alike import AnySource, Memory, Time
from gpt2lab.views.style import duration

Shapes = Sequence[ShapeLike] | Mapping[str, ShapeLike]


@dataclass(frozen=True, eq=False)
class Choice:
    """A shape and a precision. A variant that lacks the precision runs in its own."""

    label: str
    shape: dict[str, Any]
    precision: str


@dataclass(kw_only=True)
class Row:
    """All that is known of one variant. `notes` says why the rest is not."""

    label: str
    variant: Variant
    precision: str  # the chosen one, unless the variant lacks it
    notes: list[str] = field(default_factory=list)
    benchmark: Benchmark | None = None
    estimate: Estimate | None = None  # in place of the benchmark
    floor_microseconds: float | None = None  # the roofline's
    traffic: Traffic | None = None
    model: ModelTime | None = None

    @property
    def time(self) -> Time | None:
        return self.benchmark or self.estimate


class Lesson:
    def __init__(self, op: str, names: Sequence[str | Variant], shapes: Shapes | None, precision: str | None) -> None:
        self.op = op_named(op)
        if isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise LabError(f'names must be a list of variants or of their names, such as ["naive"], not {names!r}.')
        if precision is not None and precision not in PRECISIONS:
            raise LabError(f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.")
        self.variants = _labelled([self._variant(name) for name in names])
        self.in_model = op in MODEL_OPS and op != "classifier"
        self._shapes = None if shapes is None else self._named(shapes)
        self._precisions = [precision] if precision else self._usual_precisions()
        self.memory = Memory()

    def choices(self, source: AnySource) -> list[Choice]:
        """The shapes that were asked for, or else GPT-2's own and any others at which a recording has a comparison."""
        return self.memory.once(("choices", source), lambda: self._choices(source))

    def measured(self, source: AnySource, choice: Choice, *, only_own: bool = False) -> int:
        """How many of the variants this source has a measured time for."""
        cases = [each for each in self._cases(choice).values() if not (only_own and shipped(each.variant))]
        return 0 if isinstance(source, EstimatedSource) else sum(not source.why_not(case) for case in cases)

    def timed(self, source: AnySource, choice: Choice, labels: Sequence[str]) -> list[Row]:
        """Those variants, with times that are all measured or all estimated."""
        rows = [
            Row(label=each, variant=self.variants[each], precision=self._precision(each, choice)) for each in labels
        ]
        timer = self._timer(source, choice, labels)
        for row in rows:
            try:
                case = case_for(row.variant, choice.shape, row.precision)
                if reason := timer.why_not(case):
                    raise LabError(f"{reason} {self._aside(timer, choice, row.label, labels)}".strip())
                time = self.memory.time(timer, row.label, case)
            except LabError as error:
                row.notes.append(str(error))
                continue
            if isinstance(time, Estimate):
                row.estimate = time
                row.notes.append(time.explanation)
            elif not isinstance(timer, EstimatedSource):
                row.benchmark = time
                row.floor_microseconds = time.microseconds * roofline(time, timer.ceilings).share
        return rows

    def add_traffic(self, source: AnySource, choice: Choice, rows: Sequence[Row]) -> None:
        """Always at the chosen shape: as it was counted, or else estimated."""
        cases = self._cases(choice)
        doing = "Counting the traffic, which takes a few seconds the first time"
        counted, why_not = self.memory.once(("counts", source, choice), lambda: self._counted(source, choice), doing)
        for row in (each for each in rows if each.label in cases):
            row.traffic = counted.get(row.label)
            if row.traffic is None and (row.time or isinstance(source, RecordedSource)):
                try:
                    row.traffic = self._estimate(source, row.label, cases[row.label]).traffic
                except LabError as error:
                    row.notes.append(f"No traffic. {error}")
        if why_not:
            rows[0].notes.append(f"The traffic is estimated, not counted. {why_not}")

    def add_models(self, source: AnySource, rows: Sequence[Row], *, estimate: bool) -> bool:
        """Returns whether a time was left out for want of an estimate."""
        models, rows_by_name, left_out = {}, {}, False
        for row in (each for each in rows if each.time or isinstance(source, RecordedSource)):
            make, name = partial(self._model, row.variant, row.precision), f"{row.label} in {row.precision}"
            try:
                self.memory.once(("plan", source, name), lambda make=make: make(source).plan)  # type: ignore[misc]
            except LabError as error:
                row.notes.append(str(error))
                continue
            models[name], rows_by_name[name] = make, row
        for name, time in self.memory.model_times(source, models, estimate=estimate).items():
            row, phases = rows_by_name[name], {"prefill": time.prefill, "decode": time.decode}
            row.model = time
            if estimate:
                row.notes += [f"No {phase} time. {each.why_none}" for phase, each in phases.items() if each.why_none]
            else:
                left_out |= not all(each.microseconds for each in phases.values())
        return left_out

    def _model(self, variant: Variant, precision: str, source: AnySource) -> Model:
        """All use the graph. Otherwise a variant that rules out the megakernel would be charged for that."""
        settings: dict[str, Any] = {self.op.name: variant, "precision": precision, "decoder": "graph"}
        return source.model().using(**settings)

    def _timer(self, source: AnySource, choice: Choice, labels: Sequence[str]) -> AnySource:
        """A recording gives way to estimates if it lacks a kernel of the reader's, or has nothing to compare."""
        if not isinstance(source, RecordedSource):
            return source
        cases = [case for label, case in self._cases(choice).items() if label in labels]
        lacking = [case for case in cases if source.why_not(case) and case.variant.source]
        is_own = any(not shipped(case.variant) or changed_settings(case.variant) for case in lacking)
        too_few = sum(not source.why_not(case) for case in cases) < 2
        return self.memory.source_of_all(source, lacking) if is_own or too_few else source

    def _aside(self, timer: AnySource, choice: Choice, label: str, labels: Sequence[str]) -> str:
        """A time that must not be read against the bars, in words: another card's, or one estimate beside another."""
        cases = self._cases(choice)
        if isinstance(timer, RecordedSource):
            timed = [each for each in labels if each in cases and not timer.why_not(cases[each])]
            beside = sorted(timed, key=lambda each: cases[each].variant.name != cases[label].variant.parent)[:1]
            with suppress(LabError):
                times = {each: self._estimate(timer, each, cases[each]).microseconds for each in [label, *beside]}
                return f"Estimated: {', beside '.join(f'{duration(time)} for {name}' for name, time in times.items())}."
        recorded = next((each for each in recorded_sources() if not each.why_not(cases[label])), None)
        return f"For reference only: {recorded.time(cases[label])}." if recorded else ""

    def _estimate(self, source: AnySource, label: str, case: Case) -> Estimate:
        return cast(Estimate, self.memory.time(self.memory.estimates(source), label, case))

    def _variant(self, name: str | Variant) -> Variant:
        if isinstance(name, Variant) and name.op != self.op.name:
            raise LabError(f"{name.op}/{name.name} is not a variant of {self.op.name}. Compare one op at a time.")
        return name if isinstance(name, Variant) else self.op.variant(name)

    def _named(self, shapes: Shapes) -> list[tuple[str, dict[str, Any]]]:
        if isinstance(shapes, str) or not isinstance(shapes, Sequence | Mapping) or not shapes:
            raise LabError(f"shapes must be a list of shapes, or a dict of them by label, not {shapes!r}.")
        if isinstance(shapes, Mapping):
            return [(str(name), self.op.shape(shape)) for name, shape in shapes.items()]
        return [(shape if isinstance(shape, str) else "", self.op.shape(shape)) for shape in shapes]

    def _usual_precisions(self) -> list[str]:
        """Banks are 4 bytes wide, so the plain matmuls are taught in float32."""
        own = [each for each in PRECISIONS if any(each in variant.precisions for variant in self.variants.values())]
        plain = any("float32" in each.precisions and each.source for each in self.variants.values())
        return own if self.op.name == "matmul" and plain else own[::-1]

    def _choices(self, source: AnySource) -> list[Choice]:
        shapes = self._shapes or self._default_shapes(source)
        every = {
            Choice(f"{name + ': ' if name else ''}{self.op.describe(shape)}, {precision}", shape, precision): name
            for precision in self._precisions
            for name, shape in shapes
        }
        enough = min(2, len(self.variants))  # one time alone is no comparison
        return [each for each, name in every.items() if name or self._shapes or self.measured(source, each) >= enough]

    def _default_shapes(self, source: AnySource) -> list[tuple[str, dict[str, Any]]]:
        """GPT-2's own, and what else was recorded. A live check of the head's 200 million logits is too slow."""
        real = [(name, self.op.shape(name)) for name in self.op.real_shapes]
        if isinstance(source, EstimatedSource):
            return real
        if (recording := source.recording) is None:
            return [(name, shape) for name, shape in real if (self.op.name, name) != ("matmul", "head")]
        held = {tuple(self.op.shape(each.shape).items()) for each in recording.benchmarks if each.op == self.op.name}
        others = [dict(items) for items in held if dict(items) not in [shape for _, shape in real]]
        others.sort(key=lambda shape: ([shape[size] for size in self.op.sizes], str(shape)))
        return real + [("", shape) for shape in others]

    def _cases(self, choice: Choice) -> dict[str, Case]:
        return {
            label: case_for(variant, choice.shape, self._precision(label, choice))
            for label, variant in self.variants.items()
            if not why_not_at(variant, choice.shape)
        }

    def _precision(self, label: str, choice: Choice) -> str:
        own = self.variants[label].precisions
        return choice.precision if choice.precision in own else own[0]

    def _counted(self, source: AnySource, choice: Choice) -> tuple[dict[str, Traffic], str]:
        """Nsight Compute's counts, or why there are none. One run counts all the variants that pass their check."""
        if isinstance(source, EstimatedSource):
            return {}, ""
        cases = self._cases(choice)
        if source.recording is None:
            cases = {row.label: cases[row.label] for row in self.timed(source, choice, list(cases)) if row.time}
        try:
            return source.counted_traffic(cases), ""
        except NsightError as error:
            return {}, str(error)


def _labelled(variants: Sequence[Variant]) -> dict[str, Variant]:
    labelled, seen = {}, Counter[str]()
    for variant in variants:
        label = " ".join([variant.name, *(f"{name}={value}" for name, value in changed_settings(variant).items())])
        seen[label] += 1
        labelled[label if seen[label] == 1 else f"{label} ({seen[label]})"] = variant
    return labelled
