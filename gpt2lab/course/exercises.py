"""An exercise: a bug to find, a budget to meet, or a kernel to write in steps. The emulator grades it, with no GPU."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpt2lab.course.blank import empty_kernel
from gpt2lab.course.contract import MARK, Contract
from gpt2lab.course.counts import words_for
from gpt2lab.course.declarations import (
    LAB_FOLDER,
    Declared,
    DeclaredStep,
    declarations,
    read_declarations,
)
from gpt2lab.course.includes import refuse_libraries
from gpt2lab.course.inherited import inheriting
from gpt2lab.course.likeness import is_mostly, shipped_original
from gpt2lab.course.steps import Examiner, Reach, Shape, Step, StepGrade
from gpt2lab.course.terms import blank_variant, bound_by, parameters_of
from gpt2lab.errors import LabError
from gpt2lab.files import KERNELS, read_text
from gpt2lab.measure.kernel.case import case_for, precision_for
from gpt2lab.measure.results import Printed, Traffic
from gpt2lab.ops.call import emulated_card, why_not_at
from gpt2lab.ops.catalogue import op_named, op_of
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Variant


@dataclass(frozen=True, kw_only=True, repr=False)
class Grade(Printed):
    """The verdict on an answer. It is true if the answer passed every step."""

    exercise: str
    passed: bool
    points: int
    out_of: int
    message: str
    steps: tuple[StepGrade, ...] = ()
    shipped: str | None = None  # the lab's kernel that the answer is a copy of, such as "matmul/mma"
    traffic: Traffic | None = None  # where it was first held to a budget, if it is right there

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Exercise:
    """A task, the kernel to start from, and the steps that an answer is held to."""

    name: str
    title: str
    task: str  # Markdown, like the hint
    hint: str
    variant: Variant  # the starter
    like: str | None  # the shipped variant whose launch the starter has; None if its own lines launch it
    precision: str
    steps: tuple[Step, ...]

    @property
    def points(self) -> int:
        return sum(step.points for step in self.steps)

    @property
    def original(self) -> str | None:
        """The shipped kernel that the starter is, but for a few lines. An honest answer may well be it too."""
        parent = op_of(self.variant).variant(self.like) if self.like else None
        return f"{parent.op}/{parent.name}" if parent and is_mostly(self.variant.source or "", parent) else None

    def grade(self, variant: Variant) -> Grade:
        """Check an answer in the emulator, and count what it executed. A wrong answer is a result, not an exception."""
        *_, last = self.grade_by_steps(variant)
        return last

    def grade_by_steps(self, variant: Variant) -> Iterator[Grade]:
        """The grade so far, before the first step and after each. If the first fails, no other is tried."""
        op_of(variant)  # refuses what is no variant
        try:
            if variant.op != self.variant.op:
                raise LabError(f"The answer must be a {self.variant.op} kernel, and this is a {variant.op}.")
            if variant.min_arch > (card := emulated_card(self.variant)).capability:  # its copies would go uncounted
                raise LabError(f"An answer must run on sm_{card.capability}, and this needs sm_{variant.min_arch}.")
            refuse_libraries(variant)
            original = shipped_original(variant, self.variant)
        except LabError as error:
            yield self.refusal(str(error))
            return
        if variant.tf32 and not self.variant.tf32:  # it would be held to a wider tolerance
            variant = dataclasses.replace(variant, tf32=False)
        examiner, graded = Examiner(variant, self.precision), list[StepGrade]()
        yield self._grade(graded, original, None)
        for step in self.steps:
            graded.append(examiner.grade(step))
            yield self._grade(graded, original, examiner.traffic)
            if not graded[0].passed:
                return

    def refusal(self, reason: str) -> Grade:
        """The grade of an answer that cannot be run."""
        message = f"{self.name}: not yet. {reason}"
        return Grade(exercise=self.name, passed=False, points=0, out_of=self.points, message=message)

    def terms(self, form: str = "{goal} {terms}") -> list[str]:
        """A paragraph a step."""
        op, paragraphs = op_of(self.variant), []
        for number, step in enumerate(self.steps, 1):
            start = f"{number}. " if len(self.steps) > 1 else "To pass: "
            goal = start + step.goal + f" ({step.points} points)" * (step.points > 1)
            paragraphs.append(form.format(goal=goal, terms=step.terms(op)))
        return paragraphs

    def __repr__(self) -> str:
        return f"{self.title}\n\n{self.task}\n\nAn answer is graded in {self.precision}.\n" + "\n".join(self.terms())

    def _repr_markdown_(self) -> str:
        terms = "\n".join(self.terms("{goal}<br><small>{terms}</small>"))
        hint = f"\n\n<details><summary>Hint</summary>\n\n{self.hint}\n\n</details>" if self.hint else ""
        return (
            f"**{self.title}**\n\n{self.task}\n\nAn answer is graded in {self.precision}.\n\n{terms}\n\n"
            f"To {'edit the starter' if self.like else 'begin'}, run `%load_ext gpt2lab`, and then "
            f"`%kernel --exercise {self.name}` in a cell of its own. That cell is then graded each time you run it."
            f"{hint}"
        )

    def _grade(self, graded: Sequence[StepGrade], original: Variant | None, traffic: Traffic | None) -> Grade:
        untried = [StepGrade(goal=step.goal, passed=False, points=0, message="") for step in self.steps[len(graded) :]]
        steps = (*graded, *untried)
        passed, points = all(step.passed for step in steps), sum(step.points for step in steps)
        lines = [f"{self.name}: {'passed' if passed else 'not yet'}."]
        if len(steps) == 1:
            lines[0] += f" {steps[0].message}" if passed else f" Asked for: {steps[0].goal}\n{steps[0].message}"
        else:
            lines[0] += f" {points} of {self.points} points."
            for number, step in enumerate(steps, 1):
                verdict = "passed" if step.passed else "NOT YET" if number <= len(graded) else "not tried"
                lines.append(f"Step {number}, {verdict}: {step.goal}\n{textwrap.indent(step.message, '  ')}".rstrip())
        shipped = f"{original.op}/{original.name}" if original else None
        if original:
            made_from = ", which the starter was made from" * (shipped == self.original)
            lines.append(f"Names and comments aside, this is all or most of the lab's own {shipped}{made_from}.")
        return Grade(
            exercise=self.name,
            passed=passed,
            points=points,
            out_of=self.points,
            message="\n".join(lines),
            steps=steps,
            shipped=shipped,
            traffic=traffic,
        )


def exercise(name: str, exercises: str | os.PathLike[str] | None = None) -> Exercise:
    """A lesson's exercise, such as "06_bank_conflicts", or its second, such as "06_bank_conflicts/build".

    `exercises` is a TOML file of your own. Its exercises join the lab's, and replace any of the same name.
    """
    own = {} if exercises is None else read_declarations(exercises)
    if not isinstance(name, str) or name not in (known := own | declarations() | own):
        raise LabError(f"There is no exercise named {name!r}. Choose from: {', '.join(own | declarations())}.")
    if exercises is None or name not in own:
        return _made(name, known[name], LAB_FOLDER)
    try:
        return _made(name, known[name], Path(exercises).expanduser().parent)
    except LabError as error:
        raise LabError(f"{exercises}: in the exercise {name}: {error}") from None


def edited(source: str, edits: Sequence[Sequence[str]]) -> str:
    """Each edit is a text that occurs once, and what takes its place."""
    for old, new in edits:
        if source.count(old) != 1:
            raise LabError(f"An exercise edits {old!r}, which its kernel does not hold exactly once.")
        source = source.replace(old, new)
    return source


def _made(name: str, declared: Declared, folder: Path) -> Exercise:
    op = op_named(declared.op)
    if declared.like is None:
        starter = _empty_starter(op, declared)
    else:
        starter = _changed_starter(op.variant(declared.like), declared, folder)
    precision = precision_for(starter, declared.precision)
    starter = dataclasses.replace(starter, precisions=(precision,), min_arch=declared.min_arch or starter.min_arch)
    if starter.min_arch > emulated_card(starter).capability:
        raise LabError(f"The emulator stands for no card of sm_{starter.min_arch}. Give a min_arch such as 80 or 90.")
    single = DeclaredStep(goal=declared.goal, large_shapes=True, budget=declared.budget, at_least=declared.at_least)
    return Exercise(
        name=name,
        title=declared.title,
        task=declared.task.strip(),
        hint=declared.hint.strip(),
        variant=starter,
        like=declared.like,
        precision=precision,
        steps=tuple(_step(each, declared, starter) for each in declared.steps or [single]),
    )


def _empty_starter(op: Op, declared: Declared) -> Variant:
    if missing := [name for name in declared.includes if not (KERNELS / name).is_file()]:
        raise LabError(f"`includes` takes the lab's headers, such as common/reduce.cuh, and {missing[0]} is none.")
    lines, body = empty_kernel(op, declared.includes)
    lines = declared.lines or lines
    contract = Contract("".join(f"{MARK} {line}\n" for line in lines) + f"\n{body}")
    for line in lines:
        contract.read(line)
    if not contract.launches:
        raise LabError("`lines` must hold a launch line.")
    start = dataclasses.replace(blank_variant(op), name="starter", idea=declared.title, source=contract.source)
    return bound_by(dataclasses.replace(start, parameters=parameters_of(op, start, contract)), op, contract)


def _changed_starter(parent: Variant, declared: Declared, folder: Path) -> Variant:
    if parent.source is None:
        raise LabError(f"{parent.op}/{parent.name} is a library's kernel, with no source. Start from another variant.")
    if lower := [name for name in declared.settings if not name.isupper()]:
        raise LabError(f"`settings` pins parameters, whose names are in capitals, and {lower[0]} is none.")
    source = edited(read_text(folder / declared.source) if declared.source else parent.source, declared.edits)
    start = inheriting(parent, **declared.launch)  # type: ignore[arg-type]
    start = start.replace(name="starter", idea=declared.title, source=source, **declared.settings)  # type: ignore[arg-type]
    return bound_by(start, op_of(parent), Contract(source))


def _step(step: DeclaredStep, declared: Declared, starter: Variant) -> Step:
    """What no answer could meet is refused here, or it would cost every student the step."""
    for count in step.budget | step.at_least:
        words_for(count)  # refuses what is no count
        most = step.budget.get(count, 100 if count.endswith("_percent") else math.inf)
        if step.at_least.get(count, 0) > most:
            raise LabError(f"{count} must be at least {step.at_least[count]:,}, and can be at most {most:,}.")
    cases = [case_for(starter, each, None, step.alignment) for each in step.shapes or declared.shapes]
    for case in cases:
        case.refuse_if_too_large_to_emulate()
    shapes, reach = [case.shape for case in cases], None
    if step.reach:
        rung = op_of(starter).variant(step.reach.variant)
        if rung.source is None:
            raise LabError(f"{rung.op}/{rung.name} is a library's kernel, with no estimate. Name another in `reach`.")
        reach = Reach(case_for(rung, step.reach.shape, declared.precision), step.reach.times)
    return Step(
        reach=reach,
        goal=step.goal,
        points=step.points,
        shapes=tuple(shapes),
        large_shapes=_large_shapes(starter, shapes) if step.large_shapes else (),
        alignment=step.alignment,
        budget=step.budget,
        at_least=step.at_least,
        settings=step.settings or 0,
    )


def _large_shapes(starter: Variant, own: Sequence[Shape]) -> tuple[Shape, ...]:
    """The op's, where the starter allows them, without the options that the step's own shapes leave out."""
    op = op_of(starter)
    unused = {
        name: option.default
        for name, option in op.options.items()
        if name != "data" and all(shape[name] == option.default for shape in own)
    }
    shapes = [op.shape({**given, **unused}) for given in op.large_shapes]
    return tuple(shape for shape in shapes if not why_not_at(starter, shape))
