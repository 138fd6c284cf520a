"""One use of an op: what a variant's `launch` function is given."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab._errors import LabError
from gpt2lab.ops._op import Op
from gpt2lab.ops._variant import Shape, Variant
from gpt2lab.runtime._compiler import Defines
from gpt2lab.runtime._device import Action, Array, Device
from gpt2lab.runtime._launch import Extent, checked_launch
from gpt2lab.runtime._program import OpUse, Program

C_TYPES = {"float32": "float", "float16": "half"}


class Call:
    """The op's arrays, its shape and the variant's parameters are all attributes: `call.x`, `call.M`, `call.TILE`."""

    def __init__(
        self,
        program: Program,
        op: Op,
        variant: Variant,
        precision: str,
        arrays: Mapping[str, Array],
        shape: Shape,
        use: OpUse,
        helpers: Mapping[str, Variant],
    ) -> None:
        self._values = {**arrays, **shape, **variant.settings}
        self._program, self._variant, self._op_use, self._helpers = program, variant, use, helpers
        self._defines = {"Real": C_TYPES[precision], **op.defines(shape), **variant.settings}
        self._cooperative = False
        self.precision = precision
        self.multiprocessors = program.device.multiprocessors

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_values"][name]
        except KeyError:
            raise AttributeError(f"The call has no array, size or parameter named {name!r}.") from None

    def launch(
        self,
        kernel: str,
        grid: Extent,
        block: Extent,
        *arguments: Any,
        shared_bytes: int = 0,
        defines: Defines | None = None,
        constants: Mapping[str, Array] | None = None,
    ) -> None:
        """Launch a kernel of the variant's source. `constants` fills its __constant__ variables first."""
        device, variant = self._program.device, self._variant
        file = f"{variant.op}/{variant.name}.cu"
        all_defines = {**self._defines, **(defines or {})}
        compiled = self._program.kernel(variant.source or "", kernel, file, all_defines)
        launch = checked_launch(device, compiled, grid, block, arguments, shared_bytes, constants, variant.alignment)
        launch = dataclasses.replace(launch, cooperative=self._cooperative)
        self._program.add_launch(self._op_use.label, launch, self._op_use)

    def scratch(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False) -> Array:
        """Memory between the kernels of one call. `zeroed` clears it once: the kernels must leave it zero."""
        return self._program.buffer(f"{self._variant.op} {name}", shape, dtype, zeroed=zeroed)

    def _cooperate(self) -> None:
        """The blocks of the launches that follow wait for each other, so the driver must start them all at once."""
        self._cooperative = True

    def _add_library_call(self, prepare: Callable[[Device], Action]) -> None:
        """Add a step that is no kernel of ours: the function that `prepare` returns."""
        self._program.add(self._op_use.label, self._program.device.prepare_library_call(prepare), self._op_use)

    def _use(self, op: Op, arrays: Mapping[str, Array], shape: Shape) -> None:
        """Run another op as part of this one, with the variant that the model chose for it, else its first."""
        variant = self._helpers.get(op.name, op.variants[0])
        add_op(
            self._program, op, variant, self.precision, arrays, op.shape(shape), self._op_use.role, within=self._op_use
        )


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
    if reason := why_not_on(variant, program.device) or why_not_at(variant, shape):
        raise LabError(reason)
    variant.launch(Call(program, op, variant, precision, arrays, shape, use, helpers or {}))


def why_not_on(variant: Variant, device: Device) -> str | None:
    """Why the device cannot run the variant, or None if it can."""
    name = f"{variant.op}/{variant.name}"
    if not device.runs_kernels:
        return f'The device "cpu" runs NumPy, not kernels such as {name}. Use device="emulator" to run it with no GPU.'
    if variant.source is None and not device.has_libraries:
        return f"{name} is a library's kernel, with no source to emulate: it needs a GPU."
    if variant.min_arch > device.capability and device.architecture.startswith("compute_") and not device.has_libraries:
        return f"{name} needs a GPU of sm_{variant.min_arch}: the emulator lacks its instructions."
    if variant.min_arch > device.capability:
        return f"{name} needs a GPU of sm_{variant.min_arch} or later; {device.description} is sm_{device.capability}."
    if variant.max_arch is not None and variant.max_arch < device.capability:
        return f"{name} runs on no GPU after sm_{variant.max_arch}; {device.description} is sm_{device.capability}."
    return None


def why_not_at(variant: Variant, shape: Shape) -> str | None:
    """Why the variant cannot take the shape, or None if it can."""
    name = f"{variant.op}/{variant.name}"
    for constraint in variant.constraints:
        if not constraint.holds(shape):
            sizes = ", ".join(f"{key}={value}" for key, value in shape.items() if key.isupper())
            return f"{name} needs {constraint.text}, and the shape is {sizes}."
    if shape.get("epilogue", "none") != "none" and not variant.fuses:
        return f"{name} has no epilogue, so it cannot apply {shape['epilogue']}."
    return None


def blocks_for(count: int, per_block: int) -> int:
    """How many blocks cover `count` things."""
    return -(-count // per_block)


def _run_reference(op: Op, arrays: Mapping[str, np.ndarray], shape: Shape) -> None:
    """float16 is a way to store numbers here, as in the kernels: the arithmetic is float32."""
    wide = {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in arrays.items()}
    with np.errstate(over="ignore", invalid="ignore"):  # the unused end of a KV cache may hold anything
        op.reference(**wide, **shape)
        for name in op.outputs:
            if name in arrays and wide[name] is not arrays[name]:
                arrays[name][...] = wide[name]
