"""Calls one variant on the caller's own arrays: NumPy's, CuPy's or PyTorch's."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.ops.call import add_op, emulator_for, fused_shape, why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.op import ArraySpec, Op, is_whole
from gpt2lab.ops.sizes import find_sizes, shape_like
from gpt2lab.ops.variant import FLOAT16, PRECISIONS, Shape, Variant
from gpt2lab.runtime.detection import gpu, open_device, why_no_gpu
from gpt2lab.runtime.device import Array, Device
from gpt2lab.runtime.program import Program


def run(variant: Variant, /, *, device: str = "auto", precision: str | None = None, **given: Any) -> Any:
    """Run a kernel on your arrays, named as its op names them. Options, such as `window`, are keywords too.

    The sizes follow from the arrays; give any that do not, such as `H`. Returns the output, or a tuple of them, as the
    same kind of array. One that the op also reads, or that you pass, is changed in place.
    NumPy arrays run on the GPU if there is one, and else in the emulator. CuPy arrays and PyTorch tensors on the GPU
    are not copied, and the work joins the current stream of their library.
    """
    op = op_of(variant)
    options = {name: value for name, value in given.items() if name in (*op.sizes, *op.options_at(given))}
    specs = op.arrays_at({name: each.default for name, each in op.options_at(options).items()} | options)
    originals = {name: value for name, value in given.items() if name not in options}
    _check_names(op, specs, originals, options)
    library = _Library(originals, device, variant)
    target = library.device
    if reason := why_not_on(variant, target):
        raise LabError(reason)

    with target.current(), library.stream():
        arrays = {name: library.view(name, value) for name, value in originals.items()}
        shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        shape = _whole_shape(op, specs, shapes, options)
        precision = _precision(variant, specs, arrays, shape, precision)
        if reason := why_not_at(variant, shape, target):
            raise LabError(reason)
        if not (fused := fused_shape(op, variant, shape, precision, target)):
            raise LabError(f"{op.name}/{variant.name} does not do the fused form of {op.describe(shape)}.")
        for name in specs.keys() - originals.keys():
            sizes = shape_like(specs[name], specs[name].shape_at(fused), specs, shapes)
            originals[name] = library.empty(sizes, specs[name].dtype_at(fused, PRECISIONS[precision]))
            arrays[name] = library.view(name, originals[name])
        for name, array in arrays.items():
            if array.size != math.prod(wanted := specs[name].shape_at(fused)):
                raise LabError(f"{name} must be {wanted} at {op.describe(fused)}, but its shape is {array.shape}.")
        outputs = op.outputs_at(fused)
        for name in outputs if library.is_on_host else ():
            if flaw := _why_not_writable(arrays[name]):
                raise LabError(f"{op.name} writes to {name}, and this array is {flaw}. Pass a copy.")

        there = {name: library.on_device(array).reshape(specs[name].shape_at(fused)) for name, array in arrays.items()}
        program = Program(target)
        add_op(program, op, variant, precision, there, fused)
        program.run()
        for name in outputs if library.is_on_host else ():
            arrays[name][...] = target.download(there[name]).reshape(arrays[name].shape)
        library.mark_changed([originals[name] for name in outputs])
    return originals[outputs[0]] if len(outputs) == 1 else tuple(originals[name] for name in outputs)


def _why_not_writable(array: np.ndarray) -> str | None:
    if not array.flags.writeable:
        return "read-only"
    repeats = any(step == 0 and size > 1 for step, size in zip(array.strides, array.shape, strict=True))
    return "expanded" if repeats else None


def _check_names(op: Op, specs: Mapping[str, ArraySpec], arrays: Mapping[str, Any], options: Shape) -> None:
    if unknown := [name for name in arrays if name not in specs]:
        known = ", ".join([*specs, *op.sizes, *(name for name in op.options_at(options) if name != "data")])
        raise LabError(f"{op.name} takes no {unknown[0]}. It takes: {known}.")
    if missing := [spec for name, spec in specs.items() if spec.role != "out" and name not in arrays]:
        raise LabError(f"{op.name} needs {' and '.join(f'{each.name} ({each.dimensions})' for each in missing)}.")


def _whole_shape(
    op: Op, specs: Mapping[str, ArraySpec], shapes: Mapping[str, tuple[int, ...]], options: Shape
) -> Shape:
    """With no V, every logit is real."""
    given = {name: value for name, value in options.items() if name.isupper()}
    if wrong := [name for name, value in given.items() if not is_whole(value, 1)]:
        raise LabError(f"{wrong[0]} must be a whole number of 1 or more, not {given[wrong[0]]!r}.")
    sizes = find_sizes(specs, shapes, given)
    if "P" in sizes:
        sizes.setdefault("V", sizes["P"])
    if missing := [size for size in op.sizes if size not in sizes]:
        raise LabError(
            f"The arrays do not tell {' and '.join(missing)}. Give {op.name} a keyword such as {missing[0]}=1."
        )
    return op.shape({**options, **sizes})


def _precision(
    variant: Variant, specs: Mapping[str, ArraySpec], arrays: Mapping[str, Array], shape: Shape, asked: str | None
) -> str:
    """The one that the arrays have. Where they fit either, float16."""

    def misfits(precision: str) -> list[str]:
        wanted = {name: specs[name].dtype_at(shape, PRECISIONS[precision]) for name in arrays}
        return [
            f"{name} must be {dtype}, not {arrays[name].dtype}"
            for name, dtype in wanted.items()
            if arrays[name].dtype != dtype
        ]

    if asked is not None and asked not in variant.precisions:
        raise LabError(f"{variant.op}/{variant.name} runs in {' and '.join(variant.precisions)} only, not {asked!r}.")
    best = min([asked] if asked else variant.precisions, key=lambda each: (len(misfits(each)), each != FLOAT16.name))
    if misfits(best):
        raise LabError(f"For {variant.op}/{variant.name} in {best}, {'; '.join(misfits(best))}. Convert it first.")
    return best


class _Library:
    """Whose arrays the caller has given, and where they lie."""

    def __init__(self, arrays: Mapping[str, Any], device: str, variant: Variant) -> None:
        kinds = {name: _kind(name, value) for name, value in arrays.items()}
        if len(set(kinds.values())) > 1:
            raise LabError(f"The arrays must be of one kind, but {', '.join(map(' is '.join, kinds.items()))}.")
        self._first = next(iter(arrays.values()))
        self._torch = sys.modules["torch"] if "PyTorch" in next(iter(kinds.values())) else None
        self.is_on_host = isinstance(self._first, np.ndarray) or bool(self._torch and not self._first.is_cuda)
        if not self.is_on_host and device not in ("auto", "cuda"):
            raise LabError(f'These arrays are on the GPU. For device="{device}", pass NumPy arrays.')
        is_emulated = device == "emulator" or (device == "auto" and why_no_gpu())
        self.device: Device = emulator_for(variant) if is_emulated else open_device(device)

    def stream(self) -> AbstractContextManager[object]:
        if self.is_on_host or not self._torch:
            return nullcontext()
        handle = self._torch.cuda.current_stream(self._first.device).cuda_stream
        protocol: Callable[[], tuple[int, int]] = lambda: (0, handle)  # noqa: E731
        cuda = sys.modules["cupy"].cuda
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=protocol)) if handle else cuda.Stream.null

    def view(self, name: str, value: Any) -> Array:
        """The same memory, as an array of NumPy or CuPy."""
        if self._torch:
            if value.layout != self._torch.strided or value.device.type not in ("cpu", "cuda") or value.is_neg():
                raise LabError(f"{name} must be a plain, dense tensor on the CPU or the GPU. Convert it first.")
            try:
                value = value.detach().numpy() if self.is_on_host else sys.modules["cupy"].asarray(value.detach())
            except (TypeError, KeyError, ValueError):
                raise LabError(
                    f"{name} is a tensor of {value.dtype}, which no kernel takes. Convert it first."
                ) from None
        if not self.is_on_host and not value.flags.c_contiguous:
            raise LabError(f"{name} is transposed or sliced, and a kernel needs it contiguous. Pass a copy.")
        if not self.is_on_host and value.device.id != gpu().index:
            raise LabError(
                f"{name} is on GPU {value.device.id}, and the lab works on GPU {gpu().index}. Move it there."
            )
        return value

    def mark_changed(self, outputs: list[Any]) -> None:
        """Autograd then refuses a backward pass that needs their earlier values."""
        for tensor in outputs if self._torch else ():
            sys.modules["torch"].autograd.graph.increment_version(tensor)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        if self._torch:
            return self._torch.empty(shape, dtype=getattr(self._torch, dtype.name), device=self._first.device)
        return np.zeros(shape, dtype) if self.is_on_host else self.device.empty(shape, dtype)

    def on_device(self, array: Array) -> Array:
        return self.device.upload(array) if self.is_on_host else array


def _kind(name: str, value: Any) -> str:
    """Neither CuPy nor PyTorch is imported for this: whoever has one of their arrays has done that."""
    if isinstance(value, np.ndarray):
        return "NumPy's"
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return "CuPy's"
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return f"PyTorch's on {getattr(value, 'device', '')}"
    raise LabError(f"{name} must be an array of NumPy or CuPy, or a tensor of PyTorch, not {type(value).__name__}.")
