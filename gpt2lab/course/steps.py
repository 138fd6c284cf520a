"""One step of an exercise: what it asks of an answer, and the verdict on one."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpt2lab.course.counts import Execution, words_for
from gpt2lab.errors import LabError, TooLargeError
from gpt2lab.measure.instruments import estimate
from gpt2lab.measure.kernel.case import Case, case_for
from gpt2lab.measure.kernel.check import Check, check_case
from gpt2lab.measure.results import Traffic
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Variant

Shape = dict[str, Any]
_GPU = "H100"


@dataclass(frozen=True)
class Reach:
    """An answer's estimated time may be so many times that of a shipped variant, at that one's shape."""

    rung: Case
    times: float

    def __str__(self) -> str:
        rung, shape = self.rung.variant, self.rung.op.describe(self.rung.shape)
        return f"{self.times:g} times {rung.op}/{rung.name}'s, on an {_GPU} at {shape}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    goal: str  # a sentence
    points: int = 1
    shapes: tuple[Shape, ...]  # an answer must be right at each, and is counted at the first
    large_shapes: tuple[Shape, ...] = ()  # and right at these, which take longest and so come last
    alignment: int | None = None  # every array starts at an odd multiple of this many bytes
    budget: Mapping[str, int] = field(default_factory=dict)  # the most of each count
    at_least: Mapping[str, int] = field(default_factory=dict)
    settings: int = 0  # the answer's parameters must have this many combinations, each right at the first shape
    reach: Reach | None = None

    def terms(self, op: Op) -> str:
        """What it holds an answer to, in words."""
        count = len(self.shapes) + len(self.large_shapes)
        text = f"Checked at {op.describe(self.shapes[0])}"
        text += f" and {count - 1} more shape{'s' * (count > 2)}" if count > 1 else ""
        text += f", with arrays aligned to {self.alignment} bytes" if self.alignment else ""
        text += f", with each of {self.settings} settings" if self.settings else ""
        limits = [f"{words_for(name)}: at least {least:,}" for name, least in self.at_least.items()]
        limits += [f"{words_for(name)}: at most {most:,}" for name, most in self.budget.items()]
        text += f". {'At the first' if count > 1 else 'There'}, {'; '.join(limits)}." if limits else "."
        return f"{text} Its estimated time: at most {self.reach}." if self.reach else text


@dataclass(frozen=True, kw_only=True)
class StepGrade:
    goal: str
    passed: bool
    points: int  # that it earned
    message: str


class Examiner:
    """Holds one answer to steps. What several of them ask for is run once."""

    def __init__(self, variant: Variant, precision: str) -> None:
        self._variant, self._precision = variant, precision
        self._checks: dict[str, Check] = {}
        self._executions: dict[str, Execution] = {}
        self.traffic: Traffic | None = None  # of the first step that had limits, and found the answer right

    def grade(self, step: Step) -> StepGrade:
        """A wrong answer is a result, not an exception."""
        lines: list[str] = []
        try:
            passed = self._meets(step, lines)
        except TooLargeError:
            raise
        except LabError as error:
            passed, lines = False, [str(error)]
        return StepGrade(goal=step.goal, passed=passed, points=step.points * passed, message="\n".join(lines))

    def _meets(self, step: Step, lines: list[str]) -> bool:
        """Raises where the answer is wrong. Else it adds what it found to `lines`."""
        for shape in step.shapes:
            self._require_right(self._case(step, shape))
        first = self._case(step, step.shapes[0])
        for other in self._other_settings(first, step.settings):
            self._require_right(other)
        findings = list(self._counted(step, first))
        passed = all(is_met for is_met, _ in findings)
        if passed and step.reach:
            findings.append(self._estimated(step.reach))
            passed = findings[-1][0]
        for shape in step.large_shapes if passed else ():
            self._require_right(self._case(step, shape))

        count = len(step.shapes) + len(step.large_shapes) * passed
        where = op_of(self._variant).describe(first.shape)
        right = f"It is right at {where}" if count == 1 else f"It is right on {count} shapes"
        lines.append(
            f"{right}, in the emulator." + f" At {where}:" * (bool(step.budget or step.at_least) and count > 1)
        )
        lines += [f"  {text}" for _, text in findings]
        return passed

    def _case(self, step: Step, shape: Shape) -> Case:
        return case_for(self._variant, shape, self._precision, step.alignment)

    def _require_right(self, case: Case) -> None:
        if (key := f"{case} {case.variant.settings}") not in self._checks:
            self._checks[key] = check_case(case, "emulator")
        if not (result := self._checks[key]):
            settings = ", ".join(f"{name}={value}" for name, value in case.variant.settings.items())
            raise LabError(result.message if case.variant is self._variant else f"With {settings}: {result.message}")

    def _other_settings(self, case: Case, count: int) -> list[Case]:
        """So many, spread evenly over the combinations, of which a sweep's first thousand stand for all."""
        parameters = self._variant.parameters
        combinations = list(itertools.islice(itertools.product(*parameters.values()), 1000))
        if len(combinations) < count:
            raise LabError(f"Its `set` lines give {len(combinations)} of the {count} settings that the task asks for.")
        chosen = [combinations[index * (len(combinations) - 1) // (count - 1)] for index in range(1, count)]
        return [case.with_settings(dict(zip(parameters, values, strict=True))) for values in chosen]

    def _estimated(self, reach: Reach) -> tuple[bool, str]:
        own, theirs = (
            estimate(each, reach.rung.shape, self._precision, _GPU).microseconds
            for each in (self._variant, reach.rung.variant)
        )
        is_met = own <= reach.times * theirs
        verdict = "within" if is_met else "OVER"
        return is_met, f"estimated time: {own:,.1f} us against {theirs:,.1f}, {verdict} the budget of {reach}"

    def _counted(self, step: Step, case: Case) -> Iterator[tuple[bool, str]]:
        execution = self._executions.setdefault(str(case), Execution(case))
        if step.budget or step.at_least:
            self.traffic = self.traffic or execution.traffic
        for name, least in step.at_least.items():
            is_met = (count := execution.count(name)) >= least
            yield (
                is_met,
                f"{words_for(name)}: {count:,}, {'at least' if is_met else 'SHORT of'} the {least:,} asked for",
            )
        for name, most in step.budget.items():
            is_met = (count := execution.count(name)) <= most
            yield is_met, f"{words_for(name)}: {count:,}, {'within' if is_met else 'OVER'} the budget of {most:,}"
