"""A user's kernel as text: CUDA source under one line that says what it is like. A cell and a file share this form."""

import argparse
import dataclasses
import keyword
import re
import shlex
import textwrap
from dataclasses import dataclass
from typing import NoReturn

from gpt2lab.course.exercises import Exercise, exercise
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import precision_for, teaching_case
from gpt2lab.ops.call import lay_out
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.formulas import Reshaped, with_formulas
from gpt2lab.ops.variant import PRECISIONS, Variant
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.shapes import ShapeDevice

MARK = "// gpt2lab:"
_FIRST_LINE = re.compile(rf"^{MARK}(.*)$", re.MULTILINE)
_C_TYPES = {
    "int32": "int",
    "uint64": "uint64_t",
    **{each.activations.name: each.c_type for each in PRECISIONS.values()},
}
_USAGE = (
    "OP --like VARIANT, or --exercise NAME; then any of --name NAME, --precision PRECISION, --set PARAMETER=VALUE, "
    '--grid "X, Y, Z", --block "X, Y, Z" and --shared-bytes "BYTES"'
)


@dataclass(frozen=True)
class Draft:
    variant: Variant  # in one precision
    parent: Variant  # a shipped variant, or the exercise's starter
    exercise: Exercise | None


def read_draft(source: str, default_name: str = "mine") -> Draft:
    """The marked line stays in the source as a comment, so that line numbers are those that the user sees."""
    if not (marked := _FIRST_LINE.search(source)):
        raise LabError(f"The source has no line such as `{MARK} matmul --like tiled`. `gpt2lab new` writes one.")
    options = _parse(marked[1])
    task = None if options.exercise is None else exercise(options.exercise)
    parent = task.variant if task else op_named(options.op).variant(options.like)
    if parent.source is None:
        raise LabError(f"{parent.op}/{parent.name} is a library's kernel, with no source. Start from another variant.")

    shape = {key: text for key in ("grid", "block", "shared_bytes") if (text := getattr(options, key)) is not None}
    reshaped = Reshaped(parent.launch, **shape)
    variant = dataclasses.replace(
        with_formulas(parent, **shape),
        name=_name(options.name, default_name, parent),
        idea=f"Your own, from {task.name if task else parent.name}.",
        parent=parent.parent if task else parent.name,
        source=source,
        precisions=(precision_for(parent, options.precision),),
    )
    code = _FIRST_LINE.sub("", source)
    for setting in options.set:
        variant = _with_setting(variant, setting, {*re.findall(r"\w+", code), *reshaped.names()})
    op = op_named(parent.op)
    known = [*op.sizes, *variant.parameters, "multiprocessors"]
    if unknown := sorted(reshaped.names() - set(known)):
        raise LabError(f"The launch shape uses {unknown[0]}. It may use: {', '.join(known)}; --set adds a parameter.")
    return Draft(variant, parent, task)


def template(draft: Draft) -> str:
    """What a new kernel has under its first line: a comment on what it is given, and its parent's source."""
    variant, case = draft.variant, teaching_case(draft.variant)
    op, device = case.op, ShapeDevice("sm_80" if variant.min_arch <= 80 else "sm_90a")
    lines = [*_wrap(f"{draft.exercise.title}. {draft.exercise.task}"), ""] if draft.exercise else []
    lines += [*_wrap(op.summary), "", f"Arrays, in {case.precision}. Each is contiguous, with its last index fastest:"]
    for array in op.arrays:
        role = "in" if array.role == "in" else "out"
        kind = _C_TYPES[array.dtype_at(case.shape, PRECISIONS[case.precision]).name]
        remarks = [
            array.only_if and f"only if {array.only_if.upper()}",
            array.holds,
            array.role == "inout" and "read too",
        ]
        remark = "; ".join(each for each in remarks if each)
        lines.append(
            f"  {role:<3} {kind:<5} {array.name}[{array.dimensions.replace(', ', '][')}]" + (remark and f": {remark}")
        )
    lines += [option.meaning for option in op.options.values() if option.meaning]
    if variant.fuses:
        lines.append("EPILOGUE may also ask for GELU or a residual add: use `finish`, from common/epilogue.cuh.")
    promises = [each.text for each in variant.constraints]
    promises += [f"every array to start at a multiple of {variant.alignment} bytes"] if variant.alignment > 1 else []
    if promises:
        lines += _wrap(f"You can expect {'; '.join(promises)}.")

    lines += ["", f"Keep each kernel's name and arguments. At {op.describe(case.shape)}, the launch is:"]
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
    return "".join(f"// {line}".rstrip() + "\n" for line in lines) + "\n" + (draft.parent.source or "")


def _as_cuda(launch: Launch) -> str:
    def extent(x: int, y: int, z: int) -> str:
        return f"dim3({x}, {y}, {z})" if z > 1 else f"dim3({x}, {y})" if y > 1 else str(x)

    shared = f", {launch.shared_bytes}" if launch.shared_bytes else ""
    return f"{launch.kernel.name}<<<{extent(*launch.grid)}, {extent(*launch.block)}{shared}>>>"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, 110)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LabError(f"Cannot read the kernel's first line: {message}. Give {_USAGE}.")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("op", nargs="?")
    for flag in "--like", "--exercise", "--name", "--precision", "--grid", "--block", "--shared-bytes":
        parser.add_argument(flag)
    parser.add_argument("--set", action="append", default=[])
    try:
        options = parser.parse_args(shlex.split(line))
    except ValueError as error:
        parser.error(str(error).lower())
    if options.exercise is not None:
        if options.op or options.like:
            parser.error("an exercise brings its own op and starter")
    elif options.op is None:
        parser.error("it names no op")
    elif options.like is None:
        names = ", ".join(each.name for each in op_named(options.op).variants if each.source)
        raise LabError(f"Say which {options.op} yours is like, with --like and one of: {names}.")
    return options


def _name(chosen: str | None, default: str, parent: Variant) -> str:
    """It names a Python variable too, and must not pass for a shipped variant's."""
    taken = {each.name for each in op_named(parent.op).variants}

    def is_free(name: str) -> bool:
        return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in taken

    if chosen is None:
        return default if is_free(default) else "mine"
    if not is_free(chosen):
        raise LabError(f"--name {chosen!r} is no Python name, or is a shipped variant's. Choose one such as my_kernel.")
    return chosen


def _with_setting(variant: Variant, setting: str, words_used: set[str]) -> Variant:
    """Changes a parameter, or adds one that the kernel uses."""
    if not (match := re.fullmatch(r"([A-Z][A-Z0-9_]*)=([0-9]{1,9})", setting)):
        raise LabError(f"--set takes a name in capitals and a whole number, such as TILE=16, not {setting!r}.")
    name, value = match[1], int(match[2])
    if name in op_named(variant.op).sizes:
        raise LabError(f"{name} is a size of {variant.op}, which each call chooses. Give the parameter another name.")
    if name not in variant.parameters and name in words_used:
        return dataclasses.replace(variant, parameters={**variant.parameters, name: (value,)})
    return variant.replace(**{name: value})  # type: ignore[arg-type]
