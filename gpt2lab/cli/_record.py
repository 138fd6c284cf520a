"""gpt2lab record: keep this GPU's figures in a file, for machines that have no GPU."""

import argparse
from dataclasses import asdict

from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.measure._jobs import PARTS
from gpt2lab.measure._recorder import record


def register(commands: Commands) -> None:
    parser = add_command(commands, "record", run, "keep this GPU's figures in a file, for machines that have none")
    parser.add_argument("path", metavar="PATH", nargs="?", help="a file or a folder (default: your own recordings)")
    parser.add_argument("--part", action="append", choices=PARTS, help="record only this part; may be repeated")
    parser.add_argument("--op", help="record only this op's kernels")
    parser.add_argument("--stale-only", action="store_true", help="record only what is stale or missing")
    parser.add_argument("--text", metavar="FILE", help="record the perplexity of this text, by window and sinks")
    parser.add_argument("--model", default="gpt2", help="the model that scores --text (default: gpt2)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    report = record(
        arguments.path,
        parts=arguments.part,
        op=arguments.op,
        stale_only=arguments.stale_only,
        text=arguments.text,
        model=arguments.model,
    )
    for reason in report.skipped:
        note(f"Skipped: {reason}")
    for entry, reason in report.failures.items():
        note(f"Failed: {entry}: {reason}")
    if arguments.json:
        show_json(asdict(report) | {"path": str(report.path)})
    else:
        show(f"Recorded {report.recorded} entries in {report.seconds:.0f} s: {report.path}")
    return 1 if report.failures else 0
