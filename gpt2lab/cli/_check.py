"""gpt2lab check: compare kernels with their references."""

import argparse
from dataclasses import asdict

from gpt2lab.cli._arguments import Commands, add_command, add_json, add_kernels, chosen_variants, note, show, show_json
from gpt2lab.measure._check import check, checking_device


def register(commands: Commands) -> None:
    parser = add_command(commands, "check", run, "compare kernels with their float64 references, in every precision")
    add_kernels(parser, default="every variant")
    parser.add_argument(
        "--device",
        default="auto",
        choices=("auto", "cuda", "emulator"),
        help="default: auto, which is cuda or else emulator",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    report = note if arguments.json else show
    verdicts = []
    for variant in chosen_variants(arguments.kernels, checking_device(arguments.device)):
        for precision in variant.precisions:
            verdict = check(variant, arguments.device, precision=precision)
            report(f"{'ok  ' if verdict.passed else 'FAIL'}  {verdict.message}")
            verdicts.append(verdict)

    if arguments.json:
        show_json([asdict(verdict) for verdict in verdicts])
    passed = sum(verdict.passed for verdict in verdicts)
    note(f"{passed} of {len(verdicts)} checks passed.")
    return 0 if passed == len(verdicts) else 1
