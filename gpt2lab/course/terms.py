"""Makes a variant what its file's contract says: its parameters, its launch, its fusions and its constraints."""

import dataclasses
from functools import partial

from gpt2lab.course.contract import EXAMPLES, Contract, Launches, check_names
from gpt2lab.course.inherited import Inherited
from gpt2lab.errors import LabError
from gpt2lab.ops.formulas import evaluate, names_in
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Constraint, Fusion, Shape, Variant


def blank_variant(op: Op) -> Variant:
    """What a kernel that is like no other starts from."""
    return Variant(op=op.name, name="", idea="", launch=Launches((), (), ()), precisions=op.variants[0].precisions)


def bound_by(variant: Variant, op: Op, contract: Contract) -> Variant:
    numbers = [*op.scalar_names, *variant.parameters, "multiprocessors"]
    if contract.launches:
        forms = [form for form in op.forms if form.name in (contract.fuses or ())]
        arrays = dict.fromkeys(
            each.name for each in (*op.own_arrays, *(each for form in forms for each in form.arrays))
        )
        of_forms = dict.fromkeys(name for form in forms for name in form.options)
        launch = contract.launch_function(arrays, [*numbers, *of_forms])
        variant = dataclasses.replace(variant, launch=launch, fuses=False, fusions=(), uses=())
    elif contract.scratch or contract.defines:
        raise LabError(f"`scratch` and `define` serve your own launch lines. Add one, such as `{EXAMPLES['launch']}`.")
    elif isinstance(variant.launch, Inherited):
        check_names(variant.launch.names(), numbers)

    if contract.fuses is not None:
        if unknown := [name for name in contract.fuses if name not in [*op.fused_forms, "nothing"]]:
            known = ", ".join([*op.fused_forms, "nothing"])
            raise LabError(f"{op.name} has no fused form {unknown[0]!r}. `fuses` takes: {known}.")
        fusions = tuple(Fusion(name) for name in contract.fuses if name != "nothing")
        variant = dataclasses.replace(variant, fuses=False, fusions=fusions)
    for text in contract.needs:
        check_names(names_in(text, 1), dict.fromkeys([*op.scalar_names, *op.numeric_options, *variant.parameters]))
    needs = (Constraint(text, partial(_holds, text, op)) for text in contract.needs)
    return dataclasses.replace(variant, constraints=(*variant.constraints, *needs))


def _holds(condition: str, op: Op, shape: Shape) -> bool:
    return bool(evaluate(condition, {**shape, **op.scalars_at(shape)}.get)[0])


def parameters_of(op: Op, start: Variant, contract: Contract) -> dict[str, tuple[int, ...]]:
    """One value is tried beside the parent's in a sweep. Several take their place."""
    parameters = dict(start.parameters)
    for name, values in contract.parameters.items():
        if name in [*op.scalar_names, *op.options, *(array.name for array in op.arrays)]:
            raise LabError(f"{name} is a size or an array of {op.name}, which each call chooses. Use another name.")
        is_change = name in parameters and len(values) == 1
        parameters[name] = start.replace(**{name: values[0]}).parameters[name] if is_change else values  # type: ignore[arg-type]
    return parameters
