"""A case is one variant at one shape. Every instrument takes one, with its random inputs and the right answer."""

import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from gpt2lab.errors import LabError, TooLargeError
from gpt2lab.install import install_command
from gpt2lab.limits import check_room
from gpt2lab.measure.progress import with_progress
from gpt2lab.ops.call import add_op, lay_out, why_not_at
from gpt2lab.ops.catalogue import op_named, op_of
from gpt2lab.ops.op import Op, is_whole
from gpt2lab.ops.variant import FLOAT16, FLOAT32, PRECISIONS, Fusion, Shape, Variant, always
from gpt2lab.runtime.detection import gpu, why_no_gpu
from gpt2lab.runtime.device import Array, Device, Launch
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice
from gpt2lab.runtime.threads import in_threads

ShapeLike = Shape | Sequence[int] | str

# Past either of these, the emulator refuses a shape before any array is made.
_MOST_EMULATED_ELEMENTS = 1 << 26
_MOST_EMULATED_FLOPS = 1 << 32
_MOST_REDRAWN_ELEMENTS = 1 << 22


class Values:
    """Random arrays for an op at a shape, and the reference's outputs for them."""

    def __init__(self, op: Op, shape: Shape, precision: str, seed: int = 0) -> None:
        self._op, self._shape, self._precision = op, shape, precision
        real, what = PRECISIONS[precision].activations, f"{op.name} at {op.describe(shape)}"
        check_room(what, op.elements(shape) * real.itemsize, "Use a smaller shape.")
        try:
            self.arrays = op.arguments(shape, real, np.random.default_rng(seed))
        except MemoryError:
            raise LabError(f"{what} does not fit in memory. Use a smaller shape.") from None

    @cached_property
    def expected(self) -> dict[str, np.ndarray]:
        """The reference's outputs, in float64, from the very inputs that the kernel gets."""
        wide = {
            name: array.astype(np.float64 if array.dtype.kind == "f" else array.dtype)
            for name, array in self.arrays.items()
        }
        self._op.reference(**wide, **self._shape)
        return {name: wide[name] for name in self._op.outputs_at(self._shape)}

    def redrawn(self) -> "Values":
        """Other random values. A large shape keeps its own, because its reference takes seconds."""
        return self._second if self._op.elements(self._shape) <= _MOST_REDRAWN_ELEMENTS else self

    @cached_property
    def _second(self) -> "Values":
        return Values(self._op, self._shape, self._precision, seed=1)


@lru_cache(maxsize=3)
def _values(op: Op, shape: tuple[tuple[str, Any], ...], precision: str) -> Values:
    """The last few are kept, because a large reference takes seconds, and an op's variants all share it."""
    return Values(op, dict(shape), precision)


@dataclass(frozen=True)
class Case:
    variant: Variant
    shape: dict[str, Any]
    precision: str
    alignment: int | None = None  # every array starts at an odd multiple of this many bytes
    l2: str = "warm"  # or "cold": the state of the cache when the case is timed
    multiprocessors: int | None = None  # fewer than the card has, which only the emulator can arrange

    def __str__(self) -> str:
        """This is also its key in a recording, so it names everything but the state of L2."""
        variant = self.variant
        changes = "".join(f" {name}={value}" for name, value in sorted(changed_settings(variant).items()))
        aligned = f", aligned to {self.alignment}" if self.alignment else ""
        return f"{variant.op}/{variant.name}{changes} in {self.precision} at {self.op.describe(self.shape)}{aligned}"

    @property
    def op(self) -> Op:
        return op_of(self.variant)

    @property
    def values(self) -> Values:
        return _values(self.op, tuple(self.shape.items()), self.precision)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return self.values.arrays

    @property
    def expected(self) -> dict[str, np.ndarray]:
        return self.values.expected

    @property
    def outputs(self) -> list[str]:
        return self.op.outputs_at(self.shape)

    @property
    def least_bytes(self) -> int:
        return self.op.least_bytes(self.shape, PRECISIONS[self.precision].activations.itemsize)

    @property
    def tolerance(self) -> float:
        """The most relative L2 error. TF32 has the digits of float16."""
        return (FLOAT16 if self.variant.tf32 else PRECISIONS[self.precision]).tolerance

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that every instrument's result starts with."""
        return {"op": self.variant.op, "variant": self.variant.name, "shape": self.shape, "precision": self.precision}

    def with_settings(self, settings: dict[str, Any]) -> "Case":
        return dataclasses.replace(self, variant=self.variant.replace(**settings))

    def add_to(self, program: Program, arrays: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Add the variant's launches to a program: on `arrays`, or else on fresh copies of the random inputs."""
        if arrays is None:
            given = self.arrays
            arrays = {name: program.allocate(host.shape, host.dtype) for name, host in given.items()}
            for name, array in arrays.items():
                program.device.write(array, given[name])
        add_op(program, self.op, self.variant, self.precision, arrays, self.shape)
        return dict(arrays)

    def is_within(self, most_elements: int, most_flops: int) -> bool:
        """A window does not count as a saving, because the reference scores every key."""
        op = self.op
        return op.elements(self.shape) <= most_elements and op.flops(self.shape | {"window": None}) <= most_flops

    def refuse_if_too_large_to_emulate(self) -> None:
        if not self.is_within(_MOST_EMULATED_ELEMENTS, _MOST_EMULATED_FLOPS):
            raise TooLargeError(
                f"{self} is too large to emulate: the limits are {_MOST_EMULATED_ELEMENTS:,} elements and "
                f"{_MOST_EMULATED_FLOPS:,} FLOPs. Use a smaller shape or a GPU."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the variant's rules, which are lambdas and have been asked already."""
        variant = self.variant
        fields = {field.name: getattr(variant, field.name) for field in dataclasses.fields(Variant)}
        fields |= {"constraints": (), "suits": always, "fusions": tuple(Fusion(each.form) for each in variant.fusions)}
        fields["launch"] = _portable_launch(variant)
        return _unpickle, (fields, self.shape, self.precision, self.alignment, self.l2)


def case_for(
    variant: Variant,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    alignment: int | None = None,
    *,
    l2: str | None = None,
) -> Case:
    """By default the shape is the op's first real one, and L2 is as the model finds it: cold in decode, else warm."""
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
    l2 = ("cold" if op.cold else "warm") if l2 is None else l2
    if l2 not in ("warm", "cold"):
        raise LabError(f'l2 must be "warm" or "cold", not {l2!r}.')
    return Case(variant, whole_shape, precision_for(variant, precision), alignment, l2)


def teaching_case(
    variant: Variant, shape: ShapeLike | None = None, precision: str | None = None, alignment: int | None = None
) -> Case:
    """The same, but the default shape is small enough to emulate."""
    return case_for(variant, op_of(variant).teaching_shape if shape is None else shape, precision, alignment)


def first_allowed(variant: Variant, shapes: Sequence[ShapeLike]) -> Case:
    """At the first of these shapes that the variant takes. If it takes none, the first one's error is raised."""
    allowed = (each for each in shapes if not why_not_at(variant, op_of(variant).shape(each)))
    return case_for(variant, next(allowed, shapes[0]))


def precision_for(variant: Variant, precision: str | None) -> str:
    """The precision asked for, or by default float16 if the variant has it."""
    if precision is None:
        return (FLOAT16 if FLOAT16.name in variant.precisions else FLOAT32).name
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise LabError(f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.")
    if precision not in variant.precisions:
        raise LabError(f"{variant.op}/{variant.name} runs in {' and '.join(variant.precisions)} only, not {precision}.")
    return precision


def shipped(variant: Variant) -> Variant | None:
    """The catalogue's variant that this one is, settings aside. None if its name, source or launch is its own."""
    own = variant.name, variant.source, variant.launch
    return next((each for each in op_of(variant).variants if (each.name, each.source, each.launch) == own), None)


def changed_settings(variant: Variant) -> dict[str, int]:
    """The settings that are not the catalogue's."""
    defaults = (shipped(variant) or variant).settings
    return {name: value for name, value in variant.settings.items() if value != defaults.get(name)}


def _portable_launch(variant: Variant) -> str | bytes:
    """The name of a shipped variant with this launch function, or else the function's own code."""
    for each in op_of(variant).variants:
        if each.launch is variant.launch:
            return each.name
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


def _unpickle(fields: dict[str, Any], *rest: Any) -> Case:
    sent = fields["launch"]
    fields["launch"] = op_named(fields["op"]).variant(sent).launch if isinstance(sent, str) else pickle.loads(sent)
    return Case(Variant(**fields), *rest)


def target_for(architecture: str | None) -> ShapeDevice:
    """A card to compile for: by default this GPU, or an H100 where there is none."""
    if architecture is None and not why_no_gpu():
        return ShapeDevice.like(gpu(), compiles=True)
    return ShapeDevice("sm_90a" if architecture is None else architecture, compiles=True)


def dry_run(case: Case, device: Device) -> list[Launch]:
    """A real device lends only its limits and its architecture."""
    if case.variant.source is None:
        raise LabError(f"{case.op.name}/{case.variant.name} is a library's kernel, with no source to compile.")
    twin = ShapeDevice.like(device, compiles=True) if device.has_values else device
    if case.multiprocessors:
        twin = ShapeDevice.like(twin, compiles=True)
        twin.multiprocessors = case.multiprocessors
    return lay_out(case.op, case.variant, case.shape, case.precision, twin).launches


def compile_ahead(cases: Sequence[Case], *, progress: bool = False) -> list[list[Launch] | LabError]:
    """The launches that each case would give this GPU, or why it would give none, as a library's kernel does."""
    target = target_for(None)
    jobs = [partial(dry_run, case, target) for case in cases]
    return in_threads(jobs, lambda started: with_progress(started, "compiling", progress))
