"""The text that a user's kernel starts as: its parent's source, under a comment on what the kernel is given."""

import textwrap
from typing import Any

import numpy as np

from gpt2lab.measure._case import teaching_case
from gpt2lab.measure._draft import Draft
from gpt2lab.measure._layouts import LAYOUTS
from gpt2lab.ops._call import C_TYPES, Call
from gpt2lab.ops._catalogue import op_of
from gpt2lab.runtime._emulated import Emulator
from gpt2lab.runtime._program import Program

_TYPES = {**C_TYPES, "int32": "int"}


def template(draft: Draft) -> str:
    """What goes under the first line."""
    variant, op = draft.variant, op_of(draft.variant)
    case = teaching_case(variant)
    call = _NotingCall(Program(Emulator()), op, variant, case.precision, case.problem.arrays, case.shape, "", {})
    call.launches, call.defined = [], dict(call._defines)
    variant.launch(call)

    lines = [*_wrap(f"{draft.exercise.title}. {draft.exercise.task}"), ""] if draft.exercise else []
    lines += [*_wrap(op.summary), "", f"Arrays, in {case.precision}. Each is contiguous, with its last index fastest:"]
    for name, (dimensions, remark) in LAYOUTS[op.name].items():
        array = case.problem.arrays.get(name, case.problem.arrays.get("logits"))  # optional outputs are like the logits
        role, kind = "out" if name in op.outputs else "in", _TYPES[np.asarray(array).dtype.name]
        lines.append(f"  {role:<3} {kind:<5} {name}[{dimensions.replace(', ', '][')}]" + (remark and f": {remark}"))
    if "window" in op.options:
        lines.append("Query t sees the keys t - window to t, and the first `sinks` keys, but never a later one.")
    if variant.fuses:
        lines.append("EPILOGUE may also ask for GELU or a residual add: use `finish`, from common/epilogue.cuh.")
    promises = [each.text for each in variant.constraints]
    promises += [f"every array to start at a multiple of {variant.alignment} bytes"] if variant.alignment > 1 else []
    if promises:
        lines += _wrap(f"You can expect {'; '.join(promises)}.")

    lines += ["", f"Keep each kernel's name and arguments. At {op.describe(case.shape)}, the launch is:"]
    lines += [f"  {launch}" for launch in call.launches]
    lines += _wrap(
        "The compiler is given " + ", ".join(f"{name}={value}" for name, value in call.defined.items()) + "."
    )
    example = f'--set ROWS=4 --grid "ceil({op.sizes[0]} / ROWS)" --block "32, ROWS"'
    lines.append(f"The first line can set parameters and the launch, as in {example}.")
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + "\n" + (draft.parent.source or "")


class _NotingCall(Call):
    """Writes launches down, and compiles nothing."""

    launches: list[str]
    defined: dict[str, Any]

    def launch(self, kernel: str, grid: Any, block: Any, *arguments: Any, **options: Any) -> None:
        shared = f", {options['shared_bytes']}" if options.get("shared_bytes") else ""
        self.launches.append(f"{kernel}<<<{_extent(grid)}, {_extent(block)}{shared}>>>")
        self.defined |= options.get("defines") or {}

    def _use(self, op: Any, arrays: Any, shape: Any) -> None:
        self.launches.append(f"the op {op.name}")


def _extent(extent: Any) -> str:
    sizes = [str(size) for size in np.atleast_1d(extent)]
    return sizes[0] if len(sizes) == 1 else f"dim3({', '.join(sizes)})"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, 110)
