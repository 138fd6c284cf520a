"""An op's kernel with an empty body."""

import re
import textwrap
from collections.abc import Sequence

from gpt2lab.course.contract import C_TYPES
from gpt2lab.ops.op import ArraySpec, Op
from gpt2lab.ops.variant import Shape

WIDTH = 110


def empty_kernel(op: Op, includes: Sequence[str] = ()) -> tuple[list[str], str]:
    """Lines that launch it with a thread for each output, without their marks, and its source."""
    shape = op.shape(op.teaching_shape)
    parameters = [
        f"{'const ' * (each.role == 'in')}{_declared_type(op, each, shape)}* {each.name}" for each in op.own_arrays
    ]
    for name, value in op.scalars_at(shape).items():
        is_wide = name == "seed" or op.sizes == (name,)
        parameters.append(f"{'float' if isinstance(value, float) else 'size_t' if is_wide else 'int'} {name}")
    start = f"__global__ void {op.name}("
    joined = ", ".join(each.replace(" ", "\0") for each in parameters)
    signature = textwrap.fill(f"{joined}) {{", WIDTH, initial_indent=start, subsequent_indent=" " * len(start))

    threads = op.arrays[0].dimensions.replace(",", " *") if op.arrays[0].role == "out" else op.sizes[0]
    contract = ["set THREADS = 256, 128, 512", f"launch {op.name}<<<ceil({threads} / THREADS), THREADS>>>"]
    headers = "".join(f'#include "{name}"\n' for name in includes) or "#include <cuda_fp16.h>\n"
    return contract, f"{headers}\n{signature}\n}}\n".replace("\0", " ")


def _declared_type(op: Op, array: ArraySpec, shape: Shape) -> str:
    """A type that depends on the shape has a macro among the op's defines."""
    if callable(array.dtype):
        return next(name for name in op.defines(shape) if re.fullmatch("[A-Z][a-z]+", name))
    return C_TYPES.get(array.dtype, "Real")
