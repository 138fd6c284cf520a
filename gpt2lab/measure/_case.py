"""One variant at one shape: what the instruments look at, here or in a profiler's subprocess."""

import dataclasses
import pickle
from dataclasses import dataclass
from typing import Any

from gpt2lab._errors import LabError, TooLargeError
from gpt2lab._install import install_command
from gpt2lab.measure._layouts import elements
from gpt2lab.measure._problem import Problem, ShapeLike, precision_for, problem_for
from gpt2lab.ops._call import why_not_at
from gpt2lab.ops._catalogue import op_named, op_of
from gpt2lab.ops._op import is_whole
from gpt2lab.ops._variant import Variant

# Past either of these, the emulator refuses a shape before any array is made.
_MOST_EMULATED_ELEMENTS = 1 << 26
_MOST_EMULATED_FLOPS = 1 << 32


@dataclass(frozen=True)
class Case:
    variant: Variant
    shape: dict[str, Any]
    precision: str
    alignment: int | None = None

    def __str__(self) -> str:
        return (
            f"{self.variant.op}/{self.variant.name} in {self.precision} at {op_of(self.variant).describe(self.shape)}"
        )

    @property
    def problem(self) -> Problem:
        return problem_for(op_of(self.variant), self.shape, self.precision)

    @property
    def least_bytes(self) -> int:
        return op_of(self.variant).least_bytes(self.shape, 2 if self.precision == "float16" else 4)

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that every instrument's result starts with."""
        return {"op": self.variant.op, "variant": self.variant.name, "shape": self.shape, "precision": self.precision}

    def is_within(self, most_elements: int, most_flops: int) -> bool:
        """A window does not count as a saving, because the reference scores every key."""
        op = op_of(self.variant)
        return elements(op, self.shape) <= most_elements and op.flops(self.shape | {"window": None}) <= most_flops

    def refuse_if_too_large_to_emulate(self) -> None:
        if not self.is_within(_MOST_EMULATED_ELEMENTS, _MOST_EMULATED_FLOPS):
            raise TooLargeError(
                f"{self} is too large to emulate: the limits are {_MOST_EMULATED_ELEMENTS:,} elements and "
                f"{_MOST_EMULATED_FLOPS:,} FLOPs. Use a smaller shape or a GPU."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the constraints, which are lambdas and have been checked."""
        fields = {field.name: getattr(self.variant, field.name) for field in dataclasses.fields(Variant)}
        fields |= {"constraints": (), "launch": _portable_launch(self.variant)}
        return _unpickle, (fields, self.shape, self.precision, self.alignment)


def case_for(
    variant: Variant, shape: ShapeLike | None = None, precision: str | None = None, alignment: int | None = None
) -> Case:
    """A checked case. The default shape is the op's first real one."""
    op = op_of(variant)
    whole_shape = op.shape(next(iter(op.real_shapes)) if shape is None else shape)
    if reason := why_not_at(variant, whole_shape):
        raise LabError(reason)
    if alignment is not None:
        if not is_whole(alignment, 4) or alignment > 256 or alignment & (alignment - 1):
            raise LabError(f"alignment must be a power of two from 4 to 256, not {alignment!r}.")
        if alignment < variant.alignment:
            raise LabError(f"{op.name}/{variant.name} needs an alignment of {variant.alignment} bytes or more.")
        alignment = int(alignment)
    return Case(variant, whole_shape, precision_for(variant, precision), alignment)


def teaching_case(
    variant: Variant, shape: ShapeLike | None = None, precision: str | None = None, alignment: int | None = None
) -> Case:
    """The same, but the default shape is small enough to emulate."""
    return case_for(variant, op_of(variant).teaching_shape if shape is None else shape, precision, alignment)


def _portable_launch(variant: Variant) -> str | bytes:
    """The name of a shipped variant with this launch function, or else the function's own code."""
    for shipped in op_of(variant).variants:
        if shipped.launch is variant.launch:
            return shipped.name
    try:
        import cloudpickle  # type: ignore[import-untyped]

        return cloudpickle.dumps(variant.launch)
    except ImportError:
        raise LabError(f"Profiling your own launch function needs cloudpickle. Run: {install_command()}") from None
    except (pickle.PicklingError, TypeError) as error:
        raise LabError(
            f"The launch function of {variant.op}/{variant.name} cannot be sent to the profiler's process ({error}). "
            "Let it use nothing but its argument, numbers and other functions."
        ) from None


def _unpickle(fields: dict[str, Any], shape: dict[str, Any], precision: str, alignment: int | None) -> Case:
    sent = fields["launch"]
    fields["launch"] = op_named(fields["op"]).variant(sent).launch if isinstance(sent, str) else pickle.loads(sent)
    return Case(Variant(**fields), shape, precision, alignment)
