"""What a new kernel starts from: a comment on what it is given, and a shipped kernel's source or an empty body."""

import textwrap
from pathlib import Path

from gpt2lab.course.blank import WIDTH, empty_kernel
from gpt2lab.course.contract import C_TYPES, EXAMPLES, MARK
from gpt2lab.course.kernel_files import Draft, read_draft
from gpt2lab.measure.kernel.case import teaching_case
from gpt2lab.ops.call import lay_out
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import PRECISIONS, Shape
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.shapes import ShapeDevice


def template(first_line: str, exercises: Path | None = None) -> str:
    """What goes under a new kernel's first line, which is given without its mark."""
    draft = read_draft(f"{MARK} {first_line}\n", is_empty=True, exercises=exercises)
    is_copy = draft.exercise.like if draft.exercise else draft.variant.parent
    return _copy(draft) if is_copy else _blank(draft)


def _copy(draft: Draft) -> str:
    variant, case = draft.variant, teaching_case(draft.variant)
    op, device = case.op, ShapeDevice("sm_80" if variant.min_arch <= 80 else "sm_90a")
    lines = _task(draft)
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
    real = PRECISIONS[precision].c_type
    advice = (
        f"The lab defines Real as {real}, and each name of a `set` line. It passes the arguments by their names, so "
        "drop or reorder them as you like. Change the launch line to suit your kernel, and add more lines such as:"
    )
    lines = [*_task(draft), *_description(op, shape, precision), "", *_wrap(advice)]
    lines += [f"  {EXAMPLES[word]}" for word in ("launch", "scratch", "needs", "define")]
    if draft.exercise:
        return _comment(lines) + (draft.parent.source or "")
    contract, body = empty_kernel(op)
    return "".join(f"{MARK} {line}\n" for line in contract) + "//\n" + _comment(lines) + body


def _task(draft: Draft) -> list[str]:
    if not (task := draft.exercise):
        return []
    goals = [f"{number}. {step.goal}" for number, step in enumerate(task.steps, 1)] if len(task.steps) > 1 else []
    return [*_wrap(f"{task.title}. {task.task}"), *(line for goal in goals for line in _wrap(goal)), ""]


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


def _as_cuda(launch: Launch) -> str:
    def extent(x: int, y: int, z: int) -> str:
        return f"dim3({x}, {y}, {z})" if z > 1 else f"dim3({x}, {y})" if y > 1 else str(x)

    shared = f", {launch.shared_bytes}" if launch.shared_bytes else ""
    return f"{launch.kernel.name}<<<{extent(*launch.grid)}, {extent(*launch.block)}{shared}>>>"


def _comment(lines: list[str]) -> str:
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + "\n"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH)
