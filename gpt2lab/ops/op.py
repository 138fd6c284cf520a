"""An op: what a step of the model computes, whichever kernel does it, and the arrays that it reads and writes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.errors import LabError
from gpt2lab.files import KERNELS
from gpt2lab.ops.formulas import evaluate
from gpt2lab.ops.variant import PRECISIONS, Precision, Shape, Variant
from gpt2lab.runtime.compiler import Defines
from gpt2lab.runtime.device import Array, Device

PEAK = 112  # a score whose exponential overflows float32


@dataclass(frozen=True)
class ArraySpec:
    """One of an op's arrays. It is contiguous, with its last index fastest."""

    name: str
    role: Literal["in", "out", "inout"]
    dimensions: str  # formulas of the op's sizes, such as "B * T, 3 * H * D"
    # "activations" or "weights", which follow the precision; a NumPy name; or a function of the shape that gives one
    dtype: str | Callable[[Shape], str] = "activations"
    holds: str = ""  # what the name and the dimensions do not say
    _: KW_ONLY
    only_if: str | None = None  # the option that asks for an optional output
    columns: str | None = None  # the size that counts a row's real columns, where the rest may be left with any value
    is_internal: bool = False  # a model gives it to the shipped kernels alone
    typical: Callable[[Shape], Any] | None = None  # for an estimate, the values of integers that decide the work

    @property
    def is_in_flight(self) -> bool:
        """Whether it is sure to pass between the kernels of one pass, as weights and a KV cache do not."""
        return self.role == "out" or (self.role == "in" and self.dtype == "activations")

    def shape_at(self, shape: Shape) -> tuple[int, ...]:
        return evaluate(self.dimensions, shape.get)

    def dtype_at(self, shape: Shape, precision: Precision) -> np.dtype:
        name = self.dtype if isinstance(self.dtype, str) else self.dtype(shape)
        return np.dtype({"activations": precision.activations, "weights": precision.weights}.get(name, name))


def peak_index(length: int) -> int:
    return 7 * length // 8


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An output before the kernel has run: NaN, or -1 for integers."""
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -1, dtype)


def random(
    generator: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, scale: float = 1, data: str = "normal"
) -> np.ndarray:
    values = generator.standard_normal(shape, np.float32)
    values *= scale
    if data == "outliers":
        values[..., ::37] *= 1000
    if data == "negative":
        values -= 200  # exp of this is zero in float32, so a softmax that forgets its maximum divides by zero
    return values.astype(dtype, copy=False)


@dataclass(frozen=True)
class Option:
    """A scalar of an op that is not a size, such as a window or an epilogue. It is a part of the shape."""

    default: Any
    text: str  # what it may be
    allows: Callable[[Any], bool]
    meaning: str = ""  # a sentence for a kernel's author, where the name does not say enough


def choice(*values: Any) -> Option:
    """One of these values; the first by default."""
    text = f"one of {', '.join(map(repr, values))}"
    return Option(values[0], text, lambda value: isinstance(value, str | Integral) and value in values)


def count(default: int | None, meaning: str = "") -> Option:
    """A whole number of 0 or more, or None if that is the default."""
    return Option(default, "a whole number of 0 or more", lambda value: value is default or is_whole(value, 0), meaning)


def positive(default: int | None) -> Option:
    """A whole number of 1 or more. With no default, it must be given."""
    return Option(default, "a whole number of 1 or more", lambda value: is_whole(value, 1))


def is_whole(value: object, least: int) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool) and int(value) >= least


# The kinds of random input. GPT-2 has a few activations in the thousands, and rows of logits that are all near -90.
DATA = choice("normal", "outliers", "negative")
# For rows of scores. With "peaks" some rows are normal, and in others one score far along the row is so much the
# largest that its exponential overflows, unless that very score is subtracted first. So one long shape tests both.
SCORE_DATA = choice("normal", "outliers", "negative", "peaks")

FUSION_KEYS = ("prologue", "epilogue")


@dataclass(frozen=True, kw_only=True)
class FusedForm:
    """The op with a neighbour's work done in the same kernel. A shape asks for it as in {"epilogue": "gelu"}."""

    name: str
    summary: str
    key: str = "epilogue"  # one of FUSION_KEYS
    replaces: str | None = None  # the op whose kernel it makes needless
    options: Mapping[str, Option] = dataclasses.field(default_factory=dict)  # that only its shapes have
    valid: Callable[[Shape], str | None] = lambda shape: None
    arrays: Sequence[ArraySpec] = ()  # each is added, or takes the place of the op's array of that name
    drops: tuple[str, ...] = ()  # the op's arrays that it does without
    shapes: Sequence[Shape] = ()  # checked on every device, besides any among the op's awkward shapes
    real_shapes: Sequence[Shape] = ()  # checked on a GPU


@dataclass(kw_only=True, eq=False)
class Op:
    name: str
    summary: str
    formula: str = ""  # in the names of its arrays, for whoever writes a kernel
    sizes: tuple[str, ...]
    options: Mapping[str, Option] = dataclasses.field(default_factory=dict)
    valid: Callable[[Shape], str | None] = lambda shape: None  # why a shape makes no sense for any variant
    arrays: Sequence[ArraySpec]  # outputs first
    scalars: Callable[[Shape], Mapping[str, Any]] = lambda shape: {}  # besides the sizes, as a kernel takes them
    forms: Sequence[FusedForm] = ()
    # Takes the arrays and the shape as keywords, and writes the outputs in the arithmetic of the arrays it is given.
    reference: Callable[..., None]
    # Given a shape and the dtype of activations, the inputs that must be other than standard normal numbers.
    inputs: Callable[[Shape, np.dtype, np.random.Generator], dict[str, np.ndarray]] = lambda *_: {}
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
    fastest: tuple[str, ...]  # best first: the preset takes the first that can run and says that it suits

    def __post_init__(self) -> None:
        self.variants = [self._adopt(variant) for variant in self.variants]

    @property
    def fused_forms(self) -> dict[str, FusedForm]:
        return {form.name: form for form in self.forms}

    @property
    def own_arrays(self) -> list[ArraySpec]:
        """Those that a user's kernel may be given."""
        return [array for array in self.arrays if not array.is_internal]

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return tuple(self.scalars_at(self.shape(self.teaching_shape)))

    @property
    def numeric_options(self) -> list[str]:
        """Those that are whole numbers, or True or False."""
        return [name for name, option in self.options.items() if isinstance(option.default, int)]

    def scalars_at(self, shape: Shape) -> dict[str, Any]:
        """The numbers that a kernel may take, by name."""
        return {**{size: shape[size] for size in self.sizes}, **self.scalars(shape)}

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
        options = self.options_at(given)
        for key in given:
            if key not in self.sizes and key not in options:
                raise LabError(f"A shape of {self.name} has no {key!r}. It has: {', '.join([sizes, *options])}.")

        shape: dict[str, Any] = {}
        for size in self.sizes:
            if not is_whole(given.get(size), 1):
                raise LabError(f"{self.name} needs {size}, a whole number of 1 or more, not {given.get(size)!r}.")
            shape[size] = int(given[size])
        for key, option in options.items():
            shape[key] = given.get(key, option.default)
            if not option.allows(shape[key]):
                raise LabError(f"{self.name}'s {key} must be {option.text}, not {shape[key]!r}.")
        for valid in self.valid, *(form.valid for form in self.forms_at(shape)):
            if problem := valid(shape):
                raise LabError(f"In a shape of {self.name}, {problem}.")
        return shape

    def describe(self, shape: Shape) -> str:
        """The sizes, and the options that are not at their defaults."""
        changed = [key for key, option in self.options_at(shape).items() if shape[key] != option.default]
        return " ".join(f"{key}={shape[key]}" for key in (*self.sizes, *changed))

    def forms_at(self, shape: Shape) -> list[FusedForm]:
        """The fused forms that the shape asks for."""
        return [form for form in self.forms if isinstance(name := shape.get(form.key), str) and name == form.name]

    def options_at(self, shape: Shape) -> dict[str, Option]:
        options = dict(self.options)
        for form in self.forms_at(shape):
            options |= {form.key: options.get(form.key, choice("none", form.name)), **form.options}
        return options

    def arrays_at(self, shape: Shape) -> dict[str, ArraySpec]:
        """The arrays that a call at this shape has, by name."""
        arrays = {array.name: array for array in self.arrays if array.only_if is None or shape[array.only_if]}
        for form in self.forms_at(shape):
            kept = {name: array for name, array in arrays.items() if name not in form.drops}
            arrays = kept | {array.name: array for array in form.arrays}
        return arrays

    def outputs_at(self, shape: Shape) -> list[str]:
        return [name for name, array in self.arrays_at(shape).items() if array.role != "in"]

    def elements(self, shape: Shape) -> int:
        """How many numbers the arrays hold."""
        return sum(math.prod(array.shape_at(shape)) for array in self.arrays_at(shape).values())

    def empty_arrays(self, device: Device, shape: Shape, precision: str) -> dict[str, Array]:
        return {
            name: device.empty(array.shape_at(shape), array.dtype_at(shape, PRECISIONS[precision]))
            for name, array in self.arrays_at(shape).items()
        }

    def arguments(self, shape: Shape, real: np.dtype, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """Random arrays for a shape and the dtype of activations. An output that is not read is full of NaN."""
        special, arrays = self.inputs(shape, real, generator), {}
        for name, array in self.arrays_at(shape).items():
            sizes, dtype = array.shape_at(shape), array.dtype_at(shape, PRECISIONS[real.name])
            if name in special:
                arrays[name] = special[name].astype(dtype, copy=False).reshape(sizes)
            else:
                arrays[name] = blank(sizes, dtype) if array.role == "out" else random(generator, sizes, dtype)
        return arrays

    def is_shipped(self, variant: Variant) -> bool:
        """Whether its source and its launch function are those of a variant in the list, whatever its name."""
        return any((each.source, each.launch) == (variant.source, variant.launch) for each in self.variants)

    def _adopt(self, variant: Variant) -> Variant:
        source = variant.source
        if source == "":
            source = (KERNELS / self.name / f"{variant.name}.cu").read_text(encoding="utf-8")
        return dataclasses.replace(variant, op=self.name, source=source)
