"""gpt2lab try: check a kernel file, rank it, and see what it does to the whole model."""

import argparse
from dataclasses import asdict
from pathlib import Path

from gpt2lab._files import read_text
from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json, show_table
from gpt2lab.measure._compare import Comparison, compare
from gpt2lab.measure._draft import Draft, read_draft
from gpt2lab.measure._tryout import try_out
from gpt2lab.model._config import Config
from gpt2lab.model._load import load, random_model
from gpt2lab.runtime._devices import why_no_gpu

_EMULATED_MODEL = Config(layers=1, heads=1, width=64, context=64, vocabulary=256)
_BEHIND_THE_LOGITS = ("embed", "layernorm", "matmul", "softmax", "attention", "gelu", "residual")
_IN_DECODE = ("matvec", "decode_attention", "sample")
_MOST_KL = 1e-3  # sound kernels stay far below this; it catches a model gone wrong


def register(commands: Commands) -> None:
    parser = add_command(commands, "try", run, "check your kernel file, rank it, and compare the whole model")
    parser.add_argument("file", metavar="FILE", type=Path, help="a file that `gpt2lab new` wrote")
    parser.add_argument("--model", help="compare on these weights, such as gpt2 (default: random ones)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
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
