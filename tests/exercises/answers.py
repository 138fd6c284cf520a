"""The solutions, as variants."""

import tomllib
from pathlib import Path

import pytest

import gpt2lab
from gpt2lab.course.exercises import edited
from gpt2lab.course.inherited import Inherited
from gpt2lab.course.kernel_files import MARK, read_draft

FOLDER = Path(__file__).parent
SOLUTIONS = tomllib.loads((FOLDER / "solutions.toml").read_text(encoding="utf-8"))


def answer(name, source, options=""):
    """As a file or a cell would give it."""
    return read_draft(f"{MARK} --exercise {name} {options}\n{source}").variant


def solved(name):
    starter, solution = gpt2lab.exercise(name).variant, SOLUTIONS[name]
    if "file" in solution:
        return answer(name, (FOLDER / "builds" / solution["file"]).read_text(encoding="utf-8"))
    return starter.replace(
        name="answer",
        source=edited(starter.source, solution.get("edits", [])),
        launch=Inherited(starter.launch, **solution.get("launch", {})),
        **solution.get("settings", {}),
    )


def builds_are_slow(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("/build")) for name in names]
