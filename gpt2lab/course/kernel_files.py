"""A user's kernel as text: CUDA source under lines that say what it is. A cell and a file share this form."""

import argparse
import dataclasses
import keyword
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gpt2lab.course.contract import EXAMPLES, MARK, Contract
from gpt2lab.course.exercises import Exercise, exercise
from gpt2lab.course.inherited import inheriting
from gpt2lab.course.terms import blank_variant, bound_by, parameters_of
from gpt2lab.errors import LabError
from gpt2lab.files import read_text
from gpt2lab.measure.kernel.case import precision_for
from gpt2lab.ops.catalogue import OPS, op_named
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import FLOAT32, Variant
from gpt2lab.runtime.kernel_names import kernels_in

MARKED_LINE = re.compile(r"^[ \t]*//+[ \t]*gpt2lab:(.*)$", re.MULTILINE | re.IGNORECASE)
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|\s//.*""")  # one outside quotes, within which // divides
_USAGE = (
    "OP, or OP --like VARIANT, or --exercise NAME [--exercises FILE]; then any of --name NAME, "
    "--precision PRECISION, --fast-math, "
    '--tf32, --min-arch NUMBER, --set PARAMETER=VALUE, --grid "X, Y, Z", --block "X, Y, Z" and --shared-bytes "N"'
)


@dataclass(frozen=True)
class Draft:
    variant: Variant  # in one precision
    parent: Variant  # a shipped variant, which is the op's first if the kernel is like none; or the exercise's starter
    exercise: Exercise | None


def load_variant(path: str | os.PathLike[str]) -> Variant:
    """The kernel in a .cu file with a `// gpt2lab:` line. It is read, and neither compiled nor checked."""
    return read_file(path).variant


def load_variants(paths: list[str | os.PathLike[str]]) -> list[Variant]:
    """Those of files, and of each folder's .cu files that have a `// gpt2lab:` line."""
    files: list[Path] = []
    for path in map(Path, paths):
        found = [each for each in sorted(path.glob("[!.]*.cu")) if MARKED_LINE.search(read_text(each))]
        if path.is_dir() and not found:
            raise LabError(f"{path} has no .cu file with a `{MARK}` line. `gpt2lab new` writes one.")
        files += found or [path]
    named: dict[tuple[str, str], Variant] = {}
    for each in map(load_variant, dict.fromkeys(file.resolve() for file in files)):
        if (other := named.setdefault((each.op, each.name), each)) is not each:
            raise LabError(f"{other.path} and {each.path} are both {each.op}/{each.name}. Give one a --name.")
    return list(named.values())


def read_file(path: str | os.PathLike[str], exercises: Path | None = None) -> Draft:
    if not isinstance(path, str | os.PathLike):
        raise LabError(f"A kernel file is named by a str or a path, not by {path!r}.")
    source = read_text(path)
    try:
        return read_draft(source, Path(path).stem, path=str(Path(path).absolute()), exercises=exercises)
    except LabError as error:
        raise LabError(f"{path}: {error}") from None


def read_draft(
    source: str,
    default_name: str = "mine",
    *,
    path: str | None = None,
    is_empty: bool = False,
    exercises: Path | None = None,
    task: Exercise | None = None,
) -> Draft:
    """The marked lines stay in the source as comments, so that line numbers are those that the user sees.

    `exercises` takes the place of a file that the first line names, and `task` that of the exercise itself.
    """
    if not (marked := MARKED_LINE.findall(source)):
        raise LabError(f"The source has no line such as `{MARK} matmul --like tiled`. `gpt2lab new` writes one.")
    options, contract = _parse(marked[0]), Contract(source)
    for setting in options.set:
        contract.read(f"set {setting}")
    for line in filter(str.strip, marked[1:]):
        if not line.lstrip().startswith(("--", *(f"{name} " for name in OPS))):  # the first line of a pasted kernel
            contract.read(line)

    if task is None and options.exercise is not None:
        named = options.exercises and Path(path or "").parent / os.path.expanduser(options.exercises)  # noqa: PTH111
        task = exercise(options.exercise, exercises or named)
    op = op_named(task.variant.op if task else options.op)
    parent = task.variant if task else op.variant(options.like) if options.like else op.variants[0]
    if parent.source is None:
        raise LabError(f"{parent.op}/{parent.name} is a library's kernel, with no source. Start from another variant.")
    is_copy = bool(task.like if task else options.like)
    formulas = {key: text for key in ("grid", "block", "shared_bytes") if (text := getattr(options, key)) is not None}
    if is_copy:
        start = inheriting(parent, source, op.scalar_names, **formulas)
    elif task:
        start = dataclasses.replace(blank_variant(op), precisions=parent.precisions, min_arch=parent.min_arch)
    else:
        start = blank_variant(op)
    variant = dataclasses.replace(
        start,
        name=_name(options.name, default_name, op),
        idea=f"Your own, from {task.name if task else parent.name}." if is_copy else "Your own.",
        parent=parent.parent if task else options.like,
        source=source,
        path=path,
        precisions=(precision_for(start, options.precision or _declared_precision(op, start, source)),),
        parameters=parameters_of(op, start, contract),
        fast_math=options.fast_math,
        tf32=options.tf32 or start.tf32,
        min_arch=options.min_arch or start.min_arch,
    )
    if contract.launches and formulas:
        raise LabError("--grid, --block and --shared-bytes change a parent's launch. Put them in your launch lines.")
    if not (is_copy or contract.launches or is_empty):
        names = ", ".join(each.name for each in op.variants if each.source)
        raise LabError(
            f"Say how your {op.name} is launched: in a line such as `{MARK} {EXAMPLES['launch']}`"
            + ("." if task else f", or with --like and one of: {names}.")
        )
    return Draft(bound_by(variant, op, contract), parent, task)


def _declared_precision(op: Op, start: Variant, source: str) -> str | None:
    """float32, if the op has arrays that would be halves and no kernel takes any but floats and ints."""
    pointers = [each for kernel in kernels_in(source).values() for each in kernel.parameters if "*" in each]
    has_halves = any(array.dtype not in ("float32", "int32", "uint64") for array in op.arrays)
    is_float = pointers and all(re.search(r"\b(float[24]?|int)\b", each) for each in pointers)
    return FLOAT32.name if has_halves and is_float and FLOAT32.name in start.precisions else None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LabError(f"Cannot read the kernel's first line: {message}. Give {_USAGE}.")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("op", nargs="?")
    for flag in "--like", "--exercise", "--exercises", "--name", "--precision", "--grid", "--block", "--shared-bytes":
        parser.add_argument(flag)
    for flag in "--fast-math", "--tf32":
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--min-arch", type=int)
    parser.add_argument("--set", action="append", default=[])
    try:
        options = parser.parse_args(shlex.split(_COMMENT.sub(r"\1", line)))
    except ValueError as error:
        parser.error(str(error).lower())
    if options.exercise is not None and (options.op or options.like):
        parser.error("an exercise brings its own op and starter")
    if options.exercise is None and options.op is None:
        parser.error("it names no op")
    return options


def _name(chosen: str | None, default: str, op: Op) -> str:
    """It names a Python variable too, and must not pass for a shipped variant's."""
    taken = {each.name for each in op.variants}

    def is_free(name: str) -> bool:
        return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in taken

    if chosen is None:
        plain = re.sub(r"\W", "_", default)
        return next(filter(is_free, [plain, f"my_{plain}", "mine"]))
    if not is_free(chosen):
        raise LabError(f"--name {chosen!r} is no Python name, or is a shipped variant's. Choose one such as my_kernel.")
    return chosen
