"""A file of exercises, the lab's or a teacher's: TOML, with a table for each. docs/teaching.md describes the keys."""

import os
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gpt2lab.errors import LabError
from gpt2lab.files import DATA, read_text

NAME = r"\w[\w.-]*(?:/\w[\w.-]*)?"
LAB_FOLDER = DATA / "exercises"

_Counts = dict[str, Annotated[int, msgspec.Meta(ge=0)]]


class DeclaredReach(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    variant: str
    times: Annotated[float, msgspec.Meta(gt=0)]
    shape: str | dict[str, Any]


class DeclaredStep(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    goal: str
    points: Annotated[int, msgspec.Meta(ge=0)] = 1
    shapes: list[dict[str, Any]] = []  # by default the exercise's
    large_shapes: bool = False
    alignment: int | None = None
    budget: _Counts = {}
    at_least: _Counts = {}
    settings: Annotated[int, msgspec.Meta(ge=2, le=100)] | None = None
    reach: DeclaredReach | None = None


class Declared(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    title: str
    task: str
    hint: str = ""
    op: str
    precision: str
    shapes: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    # The starter: a shipped variant, changed; or with no `like`, an empty body under these `// gpt2lab:` lines.
    like: str | None = None
    source: str | None = None  # a file beside this one, in place of the variant's source
    edits: list[tuple[str, str]] = []
    settings: dict[str, int] = {}
    launch: dict[str, str] = {}
    lines: list[str] = []
    includes: list[str] = []
    min_arch: int | None = None
    # What an answer is held to: these three, as a single step, or else `steps`.
    goal: str = "The kernel is right."
    budget: _Counts = {}
    at_least: _Counts = {}
    steps: list[DeclaredStep] = []

    def __post_init__(self) -> None:
        if self.steps and (self.budget or self.at_least):
            raise ValueError("with `steps`, `budget` and `at_least` belong in a step")
        if self.like is None and (self.source or self.edits or self.settings or self.launch):
            raise ValueError("`source`, `edits`, `settings` and `launch` change a variant, so name one with `like`")
        if self.like is not None and (self.lines or self.includes):
            raise ValueError("`lines` and `includes` are for an empty body, so leave `like` out")
        if unknown := self.launch.keys() - {"grid", "block", "shared_bytes"}:
            raise ValueError(f"`launch` takes grid, block and shared_bytes, and not {min(unknown)}")


@cache
def declarations() -> dict[str, Declared]:
    """The lab's own, in the order of the lessons."""
    tables = {name: each for path in LAB_FOLDER.glob("*.toml") for name, each in read_declarations(path).items()}
    return dict(sorted(tables.items()))


def read_declarations(path: str | os.PathLike[str]) -> dict[str, Declared]:
    if not isinstance(path, str | os.PathLike):
        raise LabError(f"A file of exercises is named by a str or a path, not by {path!r}.")
    try:
        tables = tomllib.loads(read_text(Path(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LabError(f"{path} is not valid TOML: {error}.") from None
    if not tables:
        raise LabError(f"{path} declares no exercise. Give each a table, such as [week_3].")
    declared = {}
    for name, table in tables.items():
        if not re.fullmatch(NAME, name):
            raise LabError(f"{path}: {name!r} cannot name an exercise. Use letters, digits, _, - and at most one /.")
        try:
            declared[name] = msgspec.convert(table, Declared)
        except msgspec.ValidationError as error:
            raise LabError(f"{path}: cannot read the exercise {name}: {error}.") from None
    return declared


def file_stem(name: str) -> str:
    """Of the file that `gpt2lab new` writes for an exercise."""
    return name.replace("/", "_")
