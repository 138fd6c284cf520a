"""An op: what a step of the model computes, whichever kernel does it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab._paths import KERNELS
from gpt2lab.ops._variant import Shape, Variant
from gpt2lab.runtime._compiler import Defines


@dataclass(frozen=True)
class Option:
    """A part of a shape that is not a size, such as a window or an epilogue."""

    default: Any
    text: str  # what it may be
    allows: Callable[[Any], bool]


def choice(*values: Any) -> Option:
    """One of these values; the first by default."""
    text = f"one of {', '.join(map(repr, values))}"
    return Option(values[0], text, lambda value: isinstance(value, str | Integral) and value in values)


def count(default: int | None) -> Option:
    """A whole number of 0 or more, or None if that is the default."""
    return Option(default, "a whole number of 0 or more", lambda value: value is default or is_whole(value, 0))


def is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


@dataclass(kw_only=True, eq=False)
class Op:
    name: str
    summary: str
    sizes: tuple[str, ...]
    options: Mapping[str, Option] = dataclasses.field(default_factory=dict)
    valid: Callable[[Shape], str | None] = lambda shape: None  # why a shape makes no sense for any variant
    outputs: tuple[str, ...]  # the arrays that it writes
    # Takes the arrays and the shape as keywords, and writes the outputs in the arithmetic of the arrays it is given.
    reference: Callable[..., None]
    # Random arrays for a shape and the dtype of `Real`. An output that the op does not read is full of NaN.
    arguments: Callable[[Shape, np.dtype, np.random.Generator], dict[str, np.ndarray]]
    defines: Callable[[Shape], Defines] = lambda shape: {}  # compile-time constants that follow from the shape
    flops: Callable[[Shape], int]
    least_bytes: Callable[[Shape, int], int]  # each input read and each output written once, given sizeof(Real)
    teaching_shape: Shape  # small enough to emulate and to draw
    awkward_shapes: Sequence[Shape]  # checked on every device
    # Checked on every device too. Together they reach every size of the real models, up to gpt2-xl, each one size at
    # a time, so that they stay cheap to emulate.
    large_shapes: Sequence[Shape] = ()
    real_shapes: Mapping[str, Shape]  # GPT-2's own, checked on a GPU; the first is the benchmark's default
    # Where the real shapes are too large to check at each call, smaller ones with the same widths stand in for them.
    checked_shapes: Sequence[Shape] = ()
    cold: bool = False  # whether the model finds the inputs outside L2, so that the benchmark should too
    variants: Sequence[Variant]  # in ladder order
    fastest: tuple[str, ...]  # best first: the preset takes the first that can run

    def __post_init__(self) -> None:
        self.variants = [self._adopt(variant) for variant in self.variants]

    def variant(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        names = ", ".join(variant.name for variant in self.variants)
        raise LabError(f"{self.name} has no variant named {name!r}. Choose from: {names}.")

    def shape(self, given: Shape | Sequence[int] | str) -> dict[str, Any]:
        """A whole shape from a mapping, from the sizes in order, or from the name of a real shape."""
        sizes = ", ".join(self.sizes)
        if isinstance(given, str):
            if given not in self.real_shapes:
                raise LabError(f"{self.name} has no shape named {given!r}. Choose from: {', '.join(self.real_shapes)}.")
            given = self.real_shapes[given]
        if isinstance(given, Sequence) and len(given) == len(self.sizes):
            given = dict(zip(self.sizes, given, strict=True))
        if not isinstance(given, Mapping):
            raise LabError(f"A shape of {self.name} is a tuple ({sizes}) or a dict with those keys, not {given!r}.")
        for key in given:
            if key not in self.sizes and key not in self.options:
                raise LabError(f"A shape of {self.name} has no {key!r}. It has: {', '.join([sizes, *self.options])}.")

        shape: dict[str, Any] = {}
        for size in self.sizes:
            if not is_whole(given.get(size), 1):
                raise LabError(f"{self.name} needs {size}, a whole number of 1 or more, not {given.get(size)!r}.")
            shape[size] = int(given[size])
        for key, option in self.options.items():
            shape[key] = given.get(key, option.default)
            if not option.allows(shape[key]):
                raise LabError(f"{self.name}'s {key} must be {option.text}, not {shape[key]!r}.")
        if problem := self.valid(shape):
            raise LabError(f"In a shape of {self.name}, {problem}.")
        return shape

    def describe(self, shape: Shape) -> str:
        """The sizes, and the options that are not at their defaults."""
        shown = [*self.sizes, *(key for key, option in self.options.items() if shape[key] != option.default)]
        return " ".join(f"{key}={shape[key]}" for key in shown)

    def _adopt(self, variant: Variant) -> Variant:
        source = variant.source
        if source == "":
            source = (KERNELS / self.name / f"{variant.name}.cu").read_text(encoding="utf-8")
        return dataclasses.replace(variant, op=self.name, source=source)
