"""The data behind `compare`: some variants' times, traffic and worth to the whole model, each measured once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import roofline
from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for, changed_settings, shipped, teaching_case
from gpt2lab.measure.kernel.nsight import NsightError
from gpt2lab.measure.kernel.traffic import emulated_traffic
from gpt2lab.measure.model_results import ModelTime
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.results import Benchmark, Traffic
from gpt2lab.measure.sources import Source, recorded_sources
from gpt2lab.model.planner import MODEL_OPS
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.variant import PRECISIONS, Variant
from gpt2lab.runtime.emulated import Emulator

Shapes = Sequence[ShapeLike] | Mapping[str, ShapeLike]

_Result = TypeVar("_Result")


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
    notes: list[str]
    benchmark: Benchmark | None = None
    floor_microseconds: float | None = None  # the roofline's
    traffic: Traffic | None = None
    model: ModelTime | None = None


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
        self._known: dict[tuple[Any, ...], Any] = {}

    def choices(self, source: Source) -> list[Choice]:
        """What the source can time. If that is nothing, the first shape stays, for its traffic."""
        return self._once(("choices", source), lambda: self._choices(source))

    def has_times(self, source: Source, *, only_own: bool = False) -> bool:
        cases = (case for each in self.choices(source) for case in self._cases(each).values())
        return any(not source.why_not(case) for case in cases if not (only_own and shipped(case.variant)))

    def row(self, source: Source, choice: Choice, label: str) -> Row:
        """A variant's times. Its traffic comes from `traffic`, for all the variants at once."""
        return self._once(("row", source, choice, label), lambda: self._row(source, choice, label))

    def traffic(self, source: Source, choice: Choice) -> dict[str, Traffic]:
        """All from one origin and one shape, so that they can be compared."""
        return self._once(("traffic", source, choice), lambda: self._traffic(source, choice))

    def _once(self, key: tuple[Any, ...], work: Callable[[], _Result]) -> _Result:
        if key not in self._known:
            self._known[key] = work()
        return self._known[key]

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

    def _choices(self, source: Source) -> list[Choice]:
        shapes = self._shapes or self._default_shapes(source.recording)
        every = [
            Choice(f"{name + ': ' if name else ''}{self.op.describe(shape)}, {precision}", shape, precision)
            for precision in self._precisions
            for name, shape in shapes
        ]
        timed = {each: [not source.why_not(case) for case in self._cases(each).values()] for each in every}
        enough = min(2, max(map(sum, timed.values())))  # one time alone is no comparison
        return [each for each in every if sum(timed[each]) >= enough] if enough else every[:1]

    def _default_shapes(self, recording: Recording | None) -> list[tuple[str, dict[str, Any]]]:
        """GPT-2's own, and what else was recorded. A live check of the head's 200 million logits is too slow."""
        real = [(name, self.op.shape(name)) for name in self.op.real_shapes]
        if recording is None:
            return [(name, shape) for name, shape in real if (self.op.name, name) != ("matmul", "head")]
        held = {tuple(self.op.shape(each.shape).items()) for each in recording.benchmarks if each.op == self.op.name}
        others = [dict(items) for items in held if dict(items) not in [shape for _, shape in real]]
        others.sort(key=lambda shape: ([shape[size] for size in self.op.sizes], str(shape)))
        return real + [("", shape) for shape in others]

    def _cases(self, choice: Choice) -> dict[str, Case]:
        return {
            label: case_for(variant, choice.shape, _precision(variant, choice))
            for label, variant in self.variants.items()
            if not why_not_at(variant, choice.shape)
        }

    def _row(self, source: Source, choice: Choice, label: str) -> Row:
        variant = self.variants[label]
        row = Row(label=label, variant=variant, precision=_precision(variant, choice), notes=[])
        try:
            case = case_for(variant, choice.shape, row.precision)
            if reason := source.why_not(case):
                raise LabError(f"{reason} {_elsewhere(case)}".strip())
            row.benchmark = source.time(case)
            row.floor_microseconds = row.benchmark.microseconds * roofline(row.benchmark, source.ceilings).share
            if self.in_model:
                key = "model", source, label, case.precision
                # All use the graph. Otherwise a variant that rules out the megakernel would be charged for that.
                settings: dict[str, Any] = {self.op.name: variant, "precision": case.precision, "decoder": "graph"}
                row.model = self._once(key, lambda: source.time_model(source.model().using(**settings)))
                phases = {"prefill": row.model.prefill, "decode": row.model.decode}
                row.notes += [f"No {name} time. {time.why_none}" for name, time in phases.items() if time.why_none]
        except LabError as error:
            row.notes.append(str(error))
        return row

    def _traffic(self, source: Source, choice: Choice) -> dict[str, Traffic]:
        if source.recording is not None:
            first = Choice("", self.op.shape(next(iter(self.op.real_shapes))), choice.precision)
            for each in choice, first:
                counted = source.counted_traffic(self._cases(each))
                if all(label in counted for label, variant in self.variants.items() if variant.source):
                    return counted
        else:
            sound = {label: t for label, t in self._cases(choice).items() if self.row(source, choice, label).benchmark}
            try:
                return source.counted_traffic(sound)
            except NsightError as error:
                for label in list(sound)[:1]:
                    self.row(source, choice, label).notes.append(f"The traffic is emulated, not counted. {error}")
        return self._emulated_traffic(source, choice)

    def _emulated_traffic(self, source: Source, choice: Choice) -> dict[str, Traffic]:
        found = {}
        for label, variant in self.variants.items():
            if why_not_on(variant, Emulator()):
                continue
            try:
                case = teaching_case(variant, None, _precision(variant, choice))
                found[label] = self._once(("emulated", label, case.precision), partial(emulated_traffic, case))
            except LabError as error:
                self.row(source, choice, label).notes.append(str(error))
        return found


def _labelled(variants: Sequence[Variant]) -> dict[str, Variant]:
    labelled, seen = {}, Counter[str]()
    for variant in variants:
        label = " ".join([variant.name, *(f"{name}={value}" for name, value in changed_settings(variant).items())])
        seen[label] += 1
        labelled[label if seen[label] == 1 else f"{label} ({seen[label]})"] = variant
    return labelled


def _precision(variant: Variant, choice: Choice) -> str:
    return choice.precision if choice.precision in variant.precisions else variant.precisions[0]


def _elsewhere(case: Case) -> str:
    """Another card's time, in words, so that it is not read against the bars."""
    for source in recorded_sources():
        if not source.why_not(case):
            return f"For reference only: {source.time(case)}."
    return ""
