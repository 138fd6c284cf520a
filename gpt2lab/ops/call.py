"""One use of an op: which variant suits it, and what that variant's `launch` function is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.errors import KernelError, LabError
from gpt2lab.ops.op import FUSION_KEYS, FusedForm, Op
from gpt2lab.ops.variant import ELEMENTWISE_FUSIONS, PRECISIONS, Shape, Variant
from gpt2lab.runtime.cards import CARDS, Card
from gpt2lab.runtime.compiler import FAST_MATH, CompileError, Defines
from gpt2lab.runtime.device import Action, Array, Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.kernel_names import kernels_in
from gpt2lab.runtime.launch import ArgumentError, Extent, TensorMap, checked_launch
from gpt2lab.runtime.program import OpUse, Program
from gpt2lab.runtime.shapes import ShapeDevice


class Call:
    """The op's arrays, its shape and the variant's parameters are all attributes: `call.x`, `call.M`, `call.TILE`."""

    def __init__(
        self, program: Program, op: Op, use: OpUse, arrays: Mapping[str, Array], helpers: Mapping[str, Variant]
    ) -> None:
        settings = use.variant.settings
        vars(self).update({**arrays, **use.shape, **settings})
        self._program, self._op, self._use, self._helpers = program, op, use, helpers
        self._defines = {"Real": PRECISIONS[use.precision].c_type, **op.defines(use.shape), **settings}
        self._defines |= {FAST_MATH: 1} if use.variant.fast_math else {}
        self.precision, self.device = use.precision, program.device
        self.multiprocessors = program.device.multiprocessors

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The call has no array, size or parameter named {name!r}.")

    def value_of(self, name: str) -> Any:
        """An array, a scalar as a kernel takes it, or a parameter. An array that this call lacks is None."""
        return {**vars(self), **self._op.scalars_at(self._use.shape)}.get(name)

    def launch(
        self,
        kernel: str,
        grid: Extent,
        block: Extent,
        *arguments: Any,
        shared_bytes: int = 0,
        defines: Defines | None = None,
        constants: Mapping[str, Array] | None = None,
        cooperative: bool = False,
    ) -> None:
        """Launch a kernel of the variant's source. `constants` fills its __constant__ variables first.

        The blocks of a `cooperative` launch may wait for each other, because the driver starts them all at once.
        """
        device, variant = self.device, self._use.variant
        compiled = self._program.kernel(variant.source or "", kernel, variant.file, self._defines | dict(defines or {}))
        options = shared_bytes, constants, variant.alignment, cooperative, self._program.overlap
        try:
            launch = checked_launch(device, compiled, grid, block, arguments, *options)
        except ArgumentError as error:
            raise ArgumentError(f"{error} It is given ({', '.join(self._described(kernel, arguments))}).") from None
        self._program.add_launch(self._use.label, launch, self._use)

    def _described(self, kernel: str, arguments: Sequence[Any]) -> Sequence[str]:
        """As the parent declares them, if they are the parent's, and else by their names and types."""
        parents = (
            each for each in self._op.variants if each.name in (self._use.variant.parent, self._use.variant.name)
        )
        for theirs in (kernels_in(each.source or "") for each in parents):
            declared = theirs.get(kernel) or next(iter(theirs.values()), None)  # the user may have renamed it
            if declared and len(declared.parameters) == len(arguments):
                return declared.parameters
        names = {id(value): name for name, value in vars(self).items()}
        return [
            f"{names.get(id(each), 'scratch')}: an array of {each.dtype}" if self.device.holds(each) else repr(each)
            for each in arguments
        ]

    def scratch(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False) -> Array:
        """Memory between the kernels of one call. `zeroed` clears it once: the kernels must leave it zero."""
        return self._program.buffer(f"{self._use.op} {name}", shape, dtype, zeroed=zeroed)

    def call_library(self, prepare: Callable[[Device], Action]) -> None:
        """Add a step that is no kernel of ours: the function that `prepare` returns."""
        self._program.add(self._use.label, self.device.prepare_library_call(prepare), self._use)

    def run_op(self, op: Op, arrays: Mapping[str, Array], shape: Shape) -> None:
        """Run another op as part of this one, with the variant that the model chose for it, else its first."""
        variant = self._helpers.get(op.name, op.variants[0])
        add_op(self._program, op, variant, self.precision, arrays, op.shape(shape), self._use.role, within=self._use)


def add_op(
    program: Program,
    op: Op,
    variant: Variant | None,
    precision: str,
    arrays: Mapping[str, Array],
    shape: Shape,
    label: str = "",
    helpers: Mapping[str, Variant] | None = None,
    within: OpUse | None = None,
) -> None:
    """Add an op to a program: as the variant's kernels, or with no variant as its NumPy reference."""
    use = OpUse(label or op.name, op.name, variant, shape, precision, within)
    if variant is None:
        program.add(use.label, lambda: _run_reference(op, arrays, shape), use)
        return
    if (key := (variant, *shape.items())) not in program.checked:
        if reason := why_not_on(variant, program.device) or why_not_at(variant, shape, program.device):
            raise LabError(reason)
        program.checked.add(key)
    variant.launch(Call(program, op, use, arrays, helpers or {}))


def lay_out(op: Op, variant: Variant, shape: Shape, precision: str, device: Device) -> Program:
    """The steps of one use of a variant, on arrays that hold nothing. A ShapeDevice lists them at no cost."""
    program = Program(device)
    add_op(program, op, variant, precision, op.empty_arrays(device, shape, precision), shape)
    return program


def why_not_on(variant: Variant, device: Device) -> str | None:
    """Why the device cannot run the variant, or None if it can."""
    name = f"{variant.op}/{variant.name}"
    if not device.runs_kernels:
        return f'The device "cpu" runs NumPy, not kernels such as {name}. Use device="emulator" to run it with no GPU.'
    if variant.source is None and not device.has_libraries:
        return f"{name} is a library's kernel, with no source to emulate: it needs a GPU."
    if isinstance(device, Emulator) and not _claims(variant, device.card) and _claims(variant, emulated_card(variant)):
        card = emulated_card(variant).name
        return f'{name} does not run on {device.card.name}. Emulate {card}, with device="emulator:{card.split()[-1]}".'
    if variant.min_arch > device.capability:
        return f"{name} needs a GPU of sm_{variant.min_arch} or later; {device.description} is sm_{device.capability}."
    if variant.max_arch is not None and variant.max_arch < device.capability:
        return f"{name} runs on no GPU after sm_{variant.max_arch}; {device.description} is sm_{device.capability}."
    return None


def emulated_card(*variants: Variant) -> Card:
    """The card that the emulator stands for when it runs these variants: an A100, or else the first that they claim."""
    claimed = (card for card in (Emulator.card, *CARDS.values()) if all(_claims(each, card) for each in variants))
    return next(claimed, Emulator.card)


def emulator_for(variant: Variant, *, races: bool = False, count: bool = False) -> Emulator:
    return Emulator(emulated_card(variant), races=races, count=count)


def _claims(variant: Variant, card: Card) -> bool:
    return variant.min_arch <= card.capability <= (variant.max_arch or card.capability)


def why_not_at(variant: Variant, shape: Shape, device: Device | None = None) -> str | None:
    """Why the variant cannot take the shape, or None if it can. Whether a fusion fits may depend on the `device`."""

    def sizes() -> str:
        return ", ".join(f"{key}={value}" for key, value in shape.items() if key.isupper())

    name = f"{variant.op}/{variant.name}"
    for constraint in variant.constraints:
        if not constraint.holds({**variant.settings, **shape}):
            return f"{name} needs {constraint.text}, and the shape is {sizes()}."
    for key in FUSION_KEYS:
        if (form := shape.get(key, "none")) == "none":
            continue
        if not (fusion := variant.all_fusions.get(form)):
            return f"{name} has no {'such ' if variant.all_fusions else ''}{key}, so it cannot apply {form}."
        if device and not fusion.where({**shape, **variant.settings}, device):
            return f"{name} cannot fuse {form} at {sizes()} on {device.description}."
    return None


def blocks_for(count: int, per_block: int) -> int:
    """How many blocks cover `count` things."""
    return -(-count // per_block)


def _run_reference(op: Op, arrays: Mapping[str, np.ndarray], shape: Shape) -> None:
    """float16 is a way to store numbers here, as in the kernels: the arithmetic is float32."""
    wide = {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in arrays.items()}
    with np.errstate(over="ignore", invalid="ignore"):  # the unused end of a KV cache may hold anything
        op.reference(**wide, **shape)
        for name in op.outputs_at(shape):
            if wide[name] is not arrays[name]:
                arrays[name][...] = wide[name]


_ELEMENTWISE = {each.form for each in ELEMENTWISE_FUSIONS}


def first_suited(candidates: Sequence[Variant], shape: Shape, device: Device) -> Variant | None:
    """The first candidate that can take the shape and says that it suits; failing that, the first that can take it."""
    able = [
        variant
        for variant in candidates
        if all(each.holds(variant.settings | dict(shape)) for each in variant.constraints)
    ]
    suited = (variant for variant in able if variant.suits({**shape, **variant.settings}, device))
    return next(suited, next(iter(able or candidates), None))


def fused_shape(op: Op, variant: Variant | None, shape: Shape, precision: str, device: Device) -> dict[str, Any] | None:
    """The whole shape to run, with the options that the variant chooses. None if it does not fuse what is asked for.

    No variant stands for the op's NumPy reference.
    """
    whole = op.shape(shape)
    forms = op.forms_at(whole)
    if variant is None:
        return whole if all(form.name in _ELEMENTWISE for form in forms) else None
    if why_not_at(variant, whole, device):
        return None
    for form in forms:
        if choose := variant.all_fusions[form.name].choose:
            whole |= choose({**whole, **variant.settings}, device)
    if op.is_shipped(variant) or all(_still_does(op, variant, form, whole, precision, device) for form in forms):
        return whole
    return None


def _still_does(op: Op, variant: Variant, form: FusedForm, shape: Shape, precision: str, device: Device) -> bool:
    """A user's variant inherits its parent's fusions, but its own source or launch function may know nothing of them.

    So the form's launches are listed and compiled. Every array of the form must reach a kernel that uses it.
    """
    edited = all(variant.source != each.source for each in op.variants)
    twin = ShapeDevice.like(device, compiles=edited)
    if form.name == "exact_gelu" and edited:  # it has no array of its own, so it must change the code
        programs = (lay_out(op, variant, each, precision, twin) for each in (shape, {**shape, "epilogue": "gelu"}))
        exact, tanh = ([launch.kernel.ptx for launch in program.launches] for program in programs)
        return exact != tanh
    if form.name in _ELEMENTWISE:  # a kernel that says `fuses` is held to these
        return True

    program, arrays = Program(twin), op.empty_arrays(twin, shape, precision)
    try:
        add_op(program, op, variant, precision, arrays, shape)
    except CompileError:
        raise
    except (KernelError, AttributeError, TypeError, ValueError):  # it lacks the form's kernel, or expects other arrays
        return False
    used = set()
    for launch in program.launches:
        for index, argument in enumerate(launch.arguments):
            array = argument.array if isinstance(argument, TensorMap) else argument
            if not edited or launch.kernel.uses_parameter(index):
                used.add(getattr(array, "allocation", None))
    return all(arrays[array.name].allocation in used for array in form.arrays)
