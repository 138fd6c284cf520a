"""gpt2lab new and try: write a kernel file to start from; then check it, rank it, and run it in the model."""

import argparse
import shlex
from dataclasses import asdict
from pathlib import Path

from gpt2lab.checkpoints.config import Config
from gpt2lab.cli.common import Commands, add_command, add_json, note, show, show_json, show_table
from gpt2lab.course.kernel_files import MARK, Draft, read_draft, template
from gpt2lab.course.ranking import try_out
from gpt2lab.errors import LabError
from gpt2lab.files import create_file, read_text
from gpt2lab.measure.comparison import Comparison, compare
from gpt2lab.model.model import load, random_model
from gpt2lab.runtime.detection import why_no_gpu

_EMULATED_MODEL = Config(layers=1, heads=1, width=64, context=64, vocabulary=256)
_BEHIND_THE_LOGITS = ("embed", "layernorm", "matmul", "softmax", "attention", "gelu", "residual")
_IN_DECODE = ("matvec", "decode_attention", "sample")
_MOST_KL = 1e-3  # sound kernels stay far below this; it catches a model gone wrong


def register(commands: Commands) -> None:
    parser = add_command(commands, "new", run_new, "write a kernel of your own to a file, starting from a shipped one")
    parser.add_argument("op", metavar="OP", nargs="?", help="the op, such as matmul")
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("--like", metavar="VARIANT", help="the variant to start from")
    start.add_argument("--exercise", metavar="NAME", help="start from an exercise instead, such as 06_bank_conflicts")
    parser.add_argument("--output", metavar="FILE", type=Path, help="default: my_VARIANT.cu, or NAME.cu")

    parser = add_command(commands, "try", run_try, "check your kernel file, rank it, and compare the whole model")
    parser.add_argument("file", metavar="FILE", type=Path, help="a file that `gpt2lab new` wrote")
    parser.add_argument("--model", help="compare on these weights, such as gpt2 (default: random ones)")
    add_json(parser)


def run_new(arguments: argparse.Namespace) -> int:
    if (arguments.op is None) != (arguments.like is None):
        raise LabError("Give an op with --like, as in `gpt2lab new matmul --like tiled`, or else --exercise alone.")
    words = ["--exercise", arguments.exercise] if arguments.op is None else [arguments.op, "--like", arguments.like]
    first_line = f"{MARK} {shlex.join(words)}\n"
    text = first_line + template(read_draft(first_line))
    path = arguments.output or Path(f"{arguments.exercise or 'my_' + arguments.like}.cu")
    try:
        create_file(path, text.encode())
    except FileExistsError:
        raise LabError(f"{path} exists, and is left as it is. Name another file with --output.") from None
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None
    show(str(path))
    note(f"Edit it, then run: gpt2lab try {shlex.quote(str(path))}")
    return 0


def run_try(arguments: argparse.Namespace) -> int:
    draft = read_draft(read_text(arguments.file), default_name=arguments.file.stem)
    report = note if arguments.json else show
    if draft.exercise:
        grade = draft.exercise.grade(draft.variant)
        report(grade.message)
        if arguments.json:
            show_json(asdict(grade))
        return 0 if grade else 1

    result = try_out(draft.variant, progress=True)
    for verdict in result.checks:
        report(f"{'ok  ' if verdict else 'FAIL'}  {verdict.message}")
    if result.rungs and not arguments.json:
        show("")
        show_table(result.rows())
        show("\n" + "\n".join(result.findings()))

    passed = result.passed
    comparison = _compare_models(draft, arguments.model) if passed else None
    if comparison:
        report(str(comparison))
        if not (passed := comparison.mean_kl is None or comparison.mean_kl <= _MOST_KL):
            report(f"FAIL  The model's predictions have changed: the mean KL should be at most {_MOST_KL:.0e}.")
    if arguments.json:
        parts = {"checks": list(map(asdict, result.checks)), "ladder": list(map(asdict, result.rungs))}
        show_json({"passed": passed, **parts, "comparison": comparison and asdict(comparison)})
    return 0 if passed else 1


def _compare_models(draft: Draft, weights: str | None) -> Comparison | None:
    """The model with the parent, against the model with the user's kernel."""
    op, emulated = draft.variant.op, bool(why_no_gpu())
    if op not in _BEHIND_THE_LOGITS and (emulated or op not in _IN_DECODE):
        note(f"\nNo model is compared: {op} has no part in " + ("the logits." if emulated else "prefill or decode."))
        return None
    device, (precision,) = "emulator" if emulated else "cuda", draft.variant.precisions
    if weights is None:
        model = random_model(_EMULATED_MODEL if emulated else Config(), device=device, precision=precision)
        weights = "a tiny random model" if emulated else "GPT-2 124M with random weights"
    else:
        model = load(weights, device, precision)
    note(f"\nComparing {weights} on {device}: with {draft.parent.name}, then with {draft.variant.name}.")
    if op in _IN_DECODE:
        note(f"KL and top-1 are of prefill, which does not use {op}. Look at the decode time.")
    return compare(model.using(None, **{op: draft.parent}), model.using(None, **{op: draft.variant}))
