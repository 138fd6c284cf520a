"""What a new kernel starts from: a comment on what it is given, and a shipped kernel's source or an empty body."""

import re
import textwrap

from gpt2lab.course.contract import C_TYPES, EXAMPLES
from gpt2lab.course.kernel_files import MARK, Draft, read_draft
from gpt2lab.measure.kernel.case import teaching_case
from gpt2lab.ops.call import lay_out
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.op import ArraySpec, Op
from gpt2lab.ops.variant import PRECISIONS, Shape
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.shapes import ShapeDevice

_WIDTH = 110


def template(first_line: str) -> str:
    """What goes under a new kernel's first line, which is given without its mark."""
    draft = read_draft(f"{MARK} {first_line}\n", is_empty=True)
    return _copy(draft) if draft.exercise or draft.variant.parent else _blank(draft)


def _copy(draft: Draft) -> str:
    variant, case = draft.variant, teaching_case(draft.variant)
    op, device = case.op, ShapeDevice("sm_80" if variant.min_arch <= 80 else "sm_90a")
    lines = [*_wrap(f"{draft.exercise.title}. {draft.exercise.task}"), ""] if draft.exercise else []
    lines += _description(op, case.shape, case.precision)
    if variant.fuses:
        lines.append("EPILOGUE may also ask for GELU or a residual add: use `finish`, from common/epilogue.cuh.")
    promises = [each.text for each in variant.constraints]
    promises += [f"every array to start at a multiple of {variant.alignment} bytes"] if variant.alignment > 1 else []
    if promises:
        lines += _wrap(f"You can expect {'; '.join(promises)}.")

    lines += ["", f"Keep each kernel's arrays in their order. At {op.describe(case.shape)}, the launch is:"]
    defines: dict[str, object] = {}
    for step in lay_out(op, variant, case.shape, case.precision, device).steps:
        if step.use and step.use.within:
            lines.append(f"  the op {step.use.op}")
        elif step.launch:
            lines.append(f"  {_as_cuda(step.launch)}")
            defines |= step.launch.kernel.defines
    lines += _wrap("The compiler is given " + ", ".join(f"{name}={value}" for name, value in defines.items()) + ".")
    example = f'--set ROWS=4 --grid "ceil({op.sizes[0]} / ROWS)" --block "32, ROWS"'
    lines.append(f"The first line can set parameters and the launch, as in {example}.")
    return _comment(lines) + (draft.parent.source or "")


def _blank(draft: Draft) -> str:
    op, (precision,) = op_named(draft.variant.op), draft.variant.precisions
    shape = op.shape(op.teaching_shape)
    parameters = [
        f"{'const ' * (each.role == 'in')}{_declared_type(op, each, shape)}* {each.name}" for each in op.own_arrays
    ]
    for name, value in op.scalars_at(shape).items():
        is_wide = name == "seed" or op.sizes == (name,)
        parameters.append(f"{'float' if isinstance(value, float) else 'size_t' if is_wide else 'int'} {name}")
    start = f"__global__ void {op.name}("
    joined = ", ".join(each.replace(" ", "\0") for each in parameters)
    signature = textwrap.fill(f"{joined}) {{", _WIDTH, initial_indent=start, subsequent_indent=" " * len(start))

    threads = op.arrays[0].dimensions.replace(",", " *") if op.arrays[0].role == "out" else op.sizes[0]
    contract = ["set THREADS = 256, 128, 512", f"launch {op.name}<<<ceil({threads} / THREADS), THREADS>>>"]
    real = PRECISIONS[precision].c_type
    advice = (
        f"The lab defines Real as {real}, and each name of a `set` line. It passes the arguments by their names, so "
        "drop or reorder them as you like. Change the launch line to suit your kernel, and add more lines such as:"
    )
    lines = [*_description(op, shape, precision), "", *_wrap(advice)]
    lines += [f"  {EXAMPLES[word]}" for word in ("launch", "scratch", "needs", "define")]
    body = f"#include <cuda_fp16.h>\n\n{signature}\n}}\n".replace("\0", " ")
    return "".join(f"{MARK} {line}\n" for line in contract) + "//\n" + _comment(lines) + body


def _description(op: Op, shape: Shape, precision: str) -> list[str]:
    lines = [*_wrap(op.summary), *(f"  {line}" for line in op.formula.splitlines())]
    lines += ["", f"Arrays, in {precision}. Each is contiguous, with its last index fastest:"]
    for array in op.own_arrays:
        kind = C_TYPES[array.dtype_at(shape, PRECISIONS[precision]).name]
        remarks = [
            array.only_if and f"only if {array.only_if.upper()}",
            array.holds,
            array.role == "inout" and "read too",
        ]
        remark = "; ".join(each for each in remarks if each)
        declared = f"{'in' if array.role == 'in' else 'out':<3} {kind:<5} {array.name}[{array.dimensions}]"
        lines.append(f"  {declared.replace(', ', '][')}" + (remark and f": {remark}"))
    return lines + [option.meaning for option in op.options.values() if option.meaning]


def _declared_type(op: Op, array: ArraySpec, shape: Shape) -> str:
    """A type that depends on the shape has a macro among the op's defines."""
    if callable(array.dtype):
        return next(name for name in op.defines(shape) if re.fullmatch("[A-Z][a-z]+", name))
    return C_TYPES.get(array.dtype, "Real")


def _as_cuda(launch: Launch) -> str:
    def extent(x: int, y: int, z: int) -> str:
        return f"dim3({x}, {y}, {z})" if z > 1 else f"dim3({x}, {y})" if y > 1 else str(x)

    shared = f", {launch.shared_bytes}" if launch.shared_bytes else ""
    return f"{launch.kernel.name}<<<{extent(*launch.grid)}, {extent(*launch.block)}{shared}>>>"


def _comment(lines: list[str]) -> str:
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + "\n"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH)
