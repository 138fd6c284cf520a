"""gpt2lab new: write a kernel file to start from."""

import argparse
import shlex
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab._files import create_file
from gpt2lab.cli._arguments import Commands, add_command, note, show
from gpt2lab.measure._draft import MARK, read_draft, template


def register(commands: Commands) -> None:
    parser = add_command(commands, "new", run, "write a kernel of your own to a file, starting from a shipped one")
    parser.add_argument("op", metavar="OP", nargs="?", help="the op, such as matmul")
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("--like", metavar="VARIANT", help="the variant to start from")
    start.add_argument("--exercise", metavar="NAME", help="start from an exercise instead, such as 06_bank_conflicts")
    parser.add_argument("--output", metavar="FILE", type=Path, help="default: my_VARIANT.cu, or NAME.cu")


def run(arguments: argparse.Namespace) -> int:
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
