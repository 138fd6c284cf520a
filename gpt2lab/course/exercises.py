"""Each lesson's exercise: a bug to find or a traffic budget to meet. The emulator grades it, so it needs no GPU."""

import dataclasses
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpt2lab.course.inherited import inheriting
from gpt2lab.errors import LabError, TooLargeError
from gpt2lab.files import DATA
from gpt2lab.measure.instruments import traffic
from gpt2lab.measure.kernel.check import check
from gpt2lab.measure.results import Traffic
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import op_named, op_of
from gpt2lab.ops.variant import Variant

_FOLDER = DATA / "exercises"


@dataclass(frozen=True, kw_only=True, repr=False)
class Grade:
    """The verdict on an answer. It is true if the answer passed."""

    exercise: str
    passed: bool
    message: str
    traffic: Traffic | None = None  # at the budget's shape, if there is a budget and the answer is right

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Exercise:
    """A task, the kernel to start from, and what an answer is held to."""

    name: str
    title: str
    task: str  # Markdown, like the hint
    hint: str
    variant: Variant  # the starter
    precision: str
    shapes: tuple[dict[str, Any], ...]  # an answer must be right at each, and at the op's large shapes
    budget: Mapping[str, int]  # the most of each of these counts of `Traffic`, at the first shape

    def grade(self, variant: Variant) -> Grade:
        """Check an answer in the emulator, and count its traffic. A wrong answer is a result, not an exception."""
        if op_of(variant).name != self.variant.op:
            return self._verdict(False, f"The answer must be a {self.variant.op} kernel, and this is a {variant.op}.")
        try:
            for shape in self.shapes:
                if not (result := check(variant, "emulator", shape=shape, precision=self.precision)):
                    return self._verdict(False, result.message)
            counted = None
            if self.budget:
                counted = traffic(variant, "emulator", shape=self.shapes[0], precision=self.precision)
            passed = all(getattr(counted, count) <= most for count, most in self.budget.items())
            large = self._large_shapes if passed else []  # they take longest, so they come last
            for shape in large:
                if not (result := check(variant, "emulator", shape=shape, precision=self.precision)):
                    return self._verdict(False, result.message)
        except TooLargeError:
            raise
        except LabError as error:
            return self._verdict(False, str(error))

        checked = f"all {len(self.shapes) + len(large)}" if passed else f"the first {len(self.shapes)}"
        text = f"{variant.op}/{variant.name} is right on {checked} shapes, in the emulator."
        text += f" At {self._budget_shape}:" if self.budget else ""
        for count, most in self.budget.items():
            spent = getattr(counted, count)
            text += f"\n  {_words(count)}: {spent:,}, {'within' if spent <= most else 'OVER'} the budget of {most:,}"
        return self._verdict(passed, text, counted)

    def __repr__(self) -> str:
        return f"{self.title}\n\n{self.task}\n\n{self._terms}"

    def _repr_markdown_(self) -> str:
        return (
            f"**{self.title}**\n\n{self.task}\n\n{self._terms}\n\n"
            f"To edit the starter, run `%load_ext gpt2lab` and then `%kernel --exercise {self.name}`: "
            "it writes a cell that is graded each time you run it.\n\n"
            f"<details><summary>Hint</summary>\n\n{self.hint}\n\n</details>"
        )

    @property
    def _large_shapes(self) -> list[dict[str, Any]]:
        """The op's, where the starter allows them, without the options that the exercise's own shapes leave out."""
        op = op_of(self.variant)
        unused = {
            name: option.default
            for name, option in op.options.items()
            if name != "data" and all(shape[name] == option.default for shape in self.shapes)
        }
        shapes = [op.shape({**given, **unused}) for given in op.large_shapes]
        return [shape for shape in shapes if not why_not_at(self.variant, shape)]

    @property
    def _terms(self) -> str:
        shapes = len(self.shapes) + len(self._large_shapes)
        right = f"An answer must pass the check in {self.precision} on {shapes} shapes"
        limits = ", ".join(f"{most:,} {_words(count)}" for count, most in self.budget.items())
        return f"{right}. Its budget at {self._budget_shape}: {limits}." if limits else f"{right}."

    @property
    def _budget_shape(self) -> str:
        return op_of(self.variant).describe(self.shapes[0])

    def _verdict(self, passed: bool, text: str, counted: Traffic | None = None) -> Grade:
        message = f"{self.name}: {'passed' if passed else 'not yet'}. {text}"
        return Grade(exercise=self.name, passed=passed, message=message, traffic=counted)


def exercise(name: str) -> Exercise:
    """The exercise of a notebook, such as `exercise("06_bank_conflicts")`."""
    if not isinstance(name, str) or name not in declarations():
        raise LabError(f"There is no exercise named {name!r}. Choose from: {', '.join(declarations())}.")
    declared = declarations()[name]
    op = op_named(declared["op"])
    parent = op.variant(declared["like"])
    own_file = _FOLDER / f"{name}.cu"
    source = own_file.read_text(encoding="utf-8") if own_file.is_file() else parent.source or ""
    starter = inheriting(parent, **declared.get("launch", {})).replace(
        name="starter",
        idea=declared["title"],
        source=edited(source, declared.get("edits", [])),
        **declared.get("settings", {}),
    )
    return Exercise(
        name=name,
        title=declared["title"],
        task=declared["task"].strip(),
        hint=declared["hint"].strip(),
        variant=dataclasses.replace(starter, precisions=(declared["precision"],)),
        precision=declared["precision"],
        shapes=tuple(map(op.shape, declared["shapes"])),
        budget=dict(declared.get("budget", {})),
    )


@cache
def declarations() -> dict[str, dict[str, Any]]:
    return tomllib.loads((_FOLDER / "exercises.toml").read_text(encoding="utf-8"))


def edited(source: str, edits: list[list[str]]) -> str:
    """Each edit is a text that occurs once, and what takes its place."""
    for old, new in edits:
        if source.count(old) != 1:
            raise LabError(f"An exercise edits {old!r}, which its kernel no longer holds once. Restore the kernel.")
        source = source.replace(old, new)
    return source


def _words(count: str) -> str:
    return count.replace("_", " ")
