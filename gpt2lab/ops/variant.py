"""A variant is one way to compute an op, declared once. A precision is the types that it computes in."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.runtime.device import Device


@dataclass(frozen=True)
class Precision:
    """Sums, statistics, the residual stream and the logits are float32 in every precision."""

    name: str  # what users call it
    weights: np.dtype  # of the matrices. Vectors are small, and stay float32
    activations: np.dtype  # between ops, and in the KV cache
    c_type: str  # of the activations: `Real` in a kernel
    tolerance: float  # the most relative L2 error of a kernel. A single element may have ten times as much
    bits: int | None = None  # of a weight, in a model whose matrices are quantized. They convert to `weights`

    @property
    def quantization(self) -> str | None:
        return f"int{self.bits}" if self.bits else None


FLOAT32 = Precision("float32", np.dtype(np.float32), np.dtype(np.float32), "float", 1e-5)
FLOAT16 = Precision("float16", np.dtype(np.float16), np.dtype(np.float16), "half", 2e-3)
PRECISIONS = {precision.name: precision for precision in (FLOAT32, FLOAT16)}


Shape = Mapping[str, Any]  # an op's sizes and options, by name
# Says yes or no to a shape on a device. The variant's parameters are in the mapping too.
Rule = Callable[[Shape, Device], bool]

MATVEC_ROWS = 64  # up to here, reading the weights is a linear layer's cost, and a matvec beats a matmul
_ROOMY_BYTES = 200_000


@dataclass(frozen=True)
class Constraint:
    """Something that a variant needs of a shape."""

    text: str
    holds: Callable[[Shape], bool]


def multiple_of(size: str, factor: int) -> Constraint:
    return Constraint(f"{size} to be a multiple of {factor}", lambda shape: shape[size] % factor == 0)


def one_of(size: str, *values: int) -> Constraint:
    return Constraint(f"{size} to be one of {', '.join(map(str, values))}", lambda shape: shape[size] in values)


def always(shape: Shape, device: Device) -> bool:
    return True


def with_tensor_cores(shape: Shape, device: Device) -> bool:
    return device.has_tensor_cores


def with_room_to_overlap(shape: Shape, device: Device) -> bool:
    """Whether shared memory holds the blocks of several kernels at once, as an H100's does."""
    return device.shared_bytes > _ROOMY_BYTES


@dataclass(frozen=True)
class Fusion:
    """A variant's word that it does one of its op's fused forms. Its launch function finds the form in the call."""

    form: str
    where: Rule = always
    choose: Callable[[Shape, Device], Shape] | None = None  # the form's options that are the variant's to choose


ELEMENTWISE_FUSIONS = (Fusion("gelu"), Fusion("exact_gelu"), Fusion("residual"))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Variant:
    """One kernel for one op. `gpt2lab.variant` gives a shipped one, and `replace` makes your own from it."""

    name: str
    idea: str
    launch: Callable[[Any], None]  # takes a Call, and adds launches to it
    parent: str | None = None  # the variant that it grew from
    # Compile-time constants, each with the values worth trying. The first value is the one in use.
    parameters: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    precisions: tuple[str, ...] = tuple(PRECISIONS)
    min_arch: int = 75  # 80 means sm_80
    max_arch: int | None = None  # for instructions that later GPUs lack, such as Hopper's wgmma
    constraints: tuple[Constraint, ...] = ()
    alignment: int = 1  # the bytes that each array must be aligned to, where its dtype asks for less
    suits: Rule = always  # where `fastest` should take it, among the shapes and cards that it can run on
    beats_matvec_from: int = MATVEC_ROWS + 1  # for a matmul: the rows of the shortest prompt that it should take
    fuses: bool = False  # short for the fusions gelu, exact_gelu and residual, which common/epilogue.cuh has
    fusions: tuple[Fusion, ...] = ()  # any others
    uses: tuple[str, ...] = ()  # the ops that its launch function runs as parts of this one
    spares_l2: bool = False  # has L2 drop its weights first, so the other kernels find their arrays still there
    tf32: bool = False  # rounds float32 operands to TF32, so it is held to float16's tolerance
    fast_math: bool = False  # compiled as with nvcc's --use_fast_math
    op: str = ""  # set by the op that lists it
    source: str | None = ""  # read from kernels/<op>/<name>.cu unless it is given; None for a library's kernel
    path: str | None = None  # of the user's file, beside which its headers may lie

    def __repr__(self) -> str:
        settings = "".join(f" {name}={value}" for name, value in self.settings.items())
        return f"<Variant {self.op}/{self.name}{settings}>"

    @property
    def settings(self) -> dict[str, int]:
        """The value in use of each parameter."""
        return {name: values[0] for name, values in self.parameters.items()}

    @property
    def file(self) -> str:
        """What the compiler and its messages call the source."""
        return self.path or f"{self.op}/{self.name}.cu"

    @cached_property
    def all_fusions(self) -> Mapping[str, Fusion]:
        """By the name of the form."""
        return {each.form: each for each in (*(ELEMENTWISE_FUSIONS if self.fuses else ()), *self.fusions)}

    def replace(
        self,
        *,
        name: str | None = None,
        idea: str | None = None,
        source: str | None = None,
        launch: Callable[[Any], None] | None = None,
        fast_math: bool | None = None,
        **settings: int | Sequence[int],
    ) -> Variant:
        """A copy with another name, idea, source or launch function, or other values of its parameters.

        A parameter in capitals is added if a new source uses it, or with a new launch function. Of several values the
        first is the one in use, and a sweep tries them all.
        """
        texts = {"name": name, "idea": idea, "source": source}
        changes: dict[str, Any] = {key: value for key, value in texts.items() if value is not None}
        for key, text in changes.items():
            if not isinstance(text, str) or not text.strip():
                raise LabError(f"A variant's {key} must be a str that is not empty, not {text!r}.")
        if launch is not None:
            if not callable(launch):
                raise LabError(f"launch must be a function, not {type(launch).__name__}.")
            changes["launch"] = launch
        if fast_math is not None:
            changes["fast_math"] = bool(fast_math)
        if source is not None and self.source is None:
            raise LabError(f"{self.op}/{self.name} is a library's kernel: it has no source to replace.")
        if name not in (None, self.name):
            changes["parent"] = self.name

        parameters = dict(self.parameters)
        for key, value in settings.items():
            is_used = launch is not None or re.search(rf"\b{re.escape(key)}\b", changes.get("source", ""))
            if key not in parameters and not (is_used and key.isupper()):
                known = ", ".join(parameters) or "none"
                raise LabError(f"{self.op}/{self.name} has no parameter {key!r}. Its parameters are: {known}.")
            values, others = (value, ()) if isinstance(value, list | tuple) else ([value], parameters.get(key, ()))
            least = min(1, *parameters.get(key, [0]))
            if not values or not all(isinstance(each, Integral) and int(each) >= least for each in values):
                raise LabError(f"{key} must be a whole number of {least} or more, not {value!r}.")
            parameters[key] = tuple(dict.fromkeys((*map(int, values), *others)))  # type: ignore[arg-type]
        return dataclasses.replace(self, parameters=parameters, **changes)
