"""gpt2lab new, try and grade: write a kernel file; check it, rank it and run it in the model; grade a class's."""

import argparse
import os
import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path

from gpt2lab.cli.common import Commands, Parser, add_command, add_json, add_shape, note, show, show_json, show_table
from gpt2lab.course.classroom.gradebook import Row, as_csv, grade_class
from gpt2lab.course.classroom.limited import Limits
from gpt2lab.course.declarations import file_stem
from gpt2lab.course.in_model import IN_DECODE, IN_PREFILL, decode_divergence, models_for, prefill_comparison
from gpt2lab.course.kernel_files import MARK, Draft, read_file
from gpt2lab.course.ranking import try_out
from gpt2lab.course.templates import template
from gpt2lab.errors import LabError
from gpt2lab.files import create_file
from gpt2lab.model.model import Model
from gpt2lab.ops.variant import PRECISIONS

_MOST_KL = 1e-3  # sound kernels stay far below this; it catches a model gone wrong


def register(commands: Commands) -> None:
    parser = add_command(commands, "new", run_new, "write a kernel of your own to a file: an empty one, or a copy")
    parser.add_argument("op", metavar="OP", nargs="?", help="the op, such as matmul")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--like", metavar="VARIANT", help="the variant to start from (default: an empty body)")
    start.add_argument("--exercise", metavar="NAME", help="start from an exercise instead, such as 06_bank_conflicts")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16, if the op or the parent has it")
    parser.add_argument("--output", metavar="FILE", type=Path, help="default: my_OP.cu, my_VARIANT.cu, or NAME.cu")
    _add_exercises(parser)

    parser = add_command(commands, "try", run_try, "check your kernel file, rank it, and compare the whole model")
    parser.add_argument("file", metavar="FILE", type=Path, help="a file that `gpt2lab new` wrote")
    parser.add_argument("--model", help="compare on these weights, such as gpt2 (default: random ones)")
    add_shape(parser, "also check at this shape, and count and time there")
    parser.add_argument(
        "--gpu", help="estimate its time, registers and occupancy for this card, such as T4 (default: yours, or H100)"
    )
    _add_exercises(parser)
    add_json(parser)

    parser = add_command(commands, "grade", run_grade, "grade a class's answers to exercises, and write a gradebook")
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+", help="a folder with a folder or file a student")
    _add_exercises(parser)
    parser.add_argument(
        "--csv", metavar="FILE", type=Path, help="write the gradebook, with every message, to a new file"
    )
    for flag, default, summary in (
        ("--seconds", Limits.seconds, "the most CPU time for one answer"),
        ("--megabytes", Limits.megabytes, "the most memory for one answer"),
        ("--jobs", min(4, os.cpu_count() or 1), "how many answers to grade at once"),
    ):
        parser.add_argument(flag, metavar="N", type=_positive, default=default, help=f"{summary} (default: {default})")
    add_json(parser)


def _add_exercises(parser: Parser) -> None:
    parser.add_argument("--exercises", metavar="FILE", type=Path, help="a TOML file of your own exercises")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def run_new(arguments: argparse.Namespace) -> int:
    if (arguments.op is None) == (arguments.exercise is None):
        raise LabError("Give an op, as in `gpt2lab new matmul` or `new matmul --like tiled`, or else --exercise alone.")
    flags = {flag: getattr(arguments, flag) for flag in ("exercise", "like", "precision")}
    words = [arguments.op] * (arguments.op is not None)
    words += [word for flag, value in flags.items() if value is not None for word in (f"--{flag}", value)]
    text = f"{MARK} {shlex.join(words)}\n{template(shlex.join(words), arguments.exercises)}"
    path = arguments.output or Path(f"{file_stem(arguments.exercise or 'my_' + (arguments.like or arguments.op))}.cu")
    try:
        create_file(path, text.encode())
    except FileExistsError:
        raise LabError(f"{path} exists, and is left as it is. Name another file with --output.") from None
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None
    show(str(path))
    own = ["--exercises", str(arguments.exercises)] if arguments.exercises else []
    note(f"Edit it, then run: gpt2lab try {shlex.join([str(path), *own])}")
    return 0


def run_grade(arguments: argparse.Namespace) -> int:
    path = arguments.csv
    if path and os.path.lexists(path):
        raise LabError(f"{path} exists, and is left as it is. Name another file with --csv.")
    if path and not (os.access(path.parent, os.W_OK) and path.parent.is_dir()):  # is_dir raises where it may not look
        raise LabError(f"Cannot write {path}: {path.parent} is no folder that you can write to.")
    limits = Limits(arguments.seconds, arguments.megabytes)
    rows = grade_class(arguments.paths, arguments.exercises, limits, arguments.jobs)
    try:
        if path:
            create_file(path, as_csv(rows))
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}. Name another file with --csv.") from None
    finally:
        _show_gradebook(rows, arguments.json)
    return 0


def _show_gradebook(rows: list[Row], as_json: bool) -> None:
    if as_json:
        return show_json(list(map(asdict, rows)))
    lines = [
        {
            "student": row.student,
            "exercise": row.exercise or row.file,
            "points": "" if row.points is None else f"{row.points} of {row.out_of}",
            "copy of": row.shipped,
            "remark": textwrap.fill(row.remark, 60),
        }
        for row in rows
    ]
    show_table(lines)


def run_try(arguments: argparse.Namespace) -> int:
    draft = read_file(arguments.file, arguments.exercises)
    report = note if arguments.json else show
    if draft.exercise:
        grade = draft.exercise.grade(draft.variant)
        report(grade.message)
        if arguments.json:
            show_json(asdict(grade))
        return 0 if grade else 1

    result = try_out(draft.variant, shape=arguments.shape, gpu=arguments.gpu, progress=True)
    for verdict in result.checks:
        report(f"{'ok  ' if verdict else 'FAIL'}  {verdict.message}")
    if result.rungs and not arguments.json:
        show("")
        show_table(result.rows())
        show("\n" + "\n".join(result.findings()))

    passed, comparison, decode_kl = result.passed, None, None
    if passed and (models := _models(draft, arguments.model)):
        if comparison := prefill_comparison(draft, *models):
            report(str(comparison))
        if draft.variant.op in IN_DECODE:
            decode_kl, agreement = decode_divergence(*models)
            report(f"decode: mean KL {decode_kl:.1e}, top-1 {agreement:.1%}, on a few steps of two rows")
        divergences = comparison.mean_kl if comparison else None, decode_kl
        if not (passed := all(each is None or each <= _MOST_KL for each in divergences)):
            report(f"FAIL  The model's predictions have changed: the mean KL should be at most {_MOST_KL:.0e}.")
    if arguments.json:
        parts = {"checks": list(map(asdict, result.checks)), "ladder": list(map(asdict, result.rungs))}
        launches = [asdict(each) | {"ptx": None} for each in result.resources.launches] if result.resources else []
        model = {"comparison": comparison and asdict(comparison), "decode_kl": decode_kl}
        show_json({"passed": passed, **parts, "launches": launches, **model})
    return 0 if passed else 1


def _models(draft: Draft, weights: str | None) -> tuple[Model, Model] | None:
    variant = draft.variant
    if variant.op not in (*IN_PREFILL, *IN_DECODE):
        note(f"\nNo model is compared: {variant.op} has no part in prefill or decode.")
        return None
    try:
        model, own = models_for(draft, weights)
    except LabError as error:
        if weights is not None:
            raise
        note(f"\nNo model is compared: {error}")
        return None
    name = weights or ("GPT-2 124M with random weights" if model.device == "cuda" else "a tiny random model")
    first = f"with {draft.parent.name}" if model.device == "cuda" else "in NumPy"
    note(f"\nComparing {name} on {model.device}: {first}, then with {variant.name}.")
    return model, own
