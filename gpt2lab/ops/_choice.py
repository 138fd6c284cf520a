"""Which variant suits a shape on a card, and which fused forms it does there. Both come from its declaration."""

from collections.abc import Sequence
from typing import Any

from gpt2lab._errors import KernelError
from gpt2lab.ops._call import add_op, lay_out, why_not_at
from gpt2lab.ops._op import FusedForm, Op
from gpt2lab.ops._variant import ELEMENTWISE_FUSIONS, MATVEC_ROWS, Shape, Variant
from gpt2lab.runtime._compiler import CompileError
from gpt2lab.runtime._device import Device
from gpt2lab.runtime._program import Program
from gpt2lab.runtime._shape_device import ShapeDevice
from gpt2lab.runtime._tensor_map import TensorMap

__all__ = ["MATVEC_ROWS", "first_suited", "fused_shape"]

_ELEMENTWISE = {each.form for each in ELEMENTWISE_FUSIONS}


def first_suited(candidates: Sequence[Variant], shape: Shape, device: Device) -> Variant | None:
    """The first candidate that can take the shape and says that it suits; failing that, the first that can take it."""
    able = [variant for variant in candidates if all(each.holds(shape) for each in variant.constraints)]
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
