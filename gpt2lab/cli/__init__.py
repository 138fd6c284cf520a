"""The `gpt2lab` command. Each module has `register`, which declares its commands and the functions that run them."""

import os
import sys
import warnings
from collections.abc import Sequence

import gpt2lab
from gpt2lab.cli import course, figures, kernels, models, setup
from gpt2lab.cli.common import Parser, note, tolerate_any_console
from gpt2lab.errors import LabError

__all__ = ["main"]

_COMMANDS = (setup, models, kernels, course, figures)

_USER_ERROR = 2
_INTERRUPTED = 130  # as a shell reports SIGINT
_BROKEN_PIPE = 141  # and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    tolerate_any_console()
    warnings.formatwarning = _one_line
    parser = Parser(prog="gpt2lab", description=gpt2lab.__doc__)
    commands = parser.add_subparsers(metavar="COMMAND", dest="command")
    for module in _COMMANDS:
        module.register(commands)

    try:
        arguments = parser.parse_args(argv)
        if arguments.command is None:
            parser.print_help()
            return 0
        return arguments.run(arguments)
    except LabError as error:
        note("gpt2lab: error: " + " ".join(line.strip() for line in str(error).splitlines()))
        return _USER_ERROR
    except KeyboardInterrupt:
        note("")
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more as it exits, and would report the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def _one_line(message: Warning | str, *_where: object, **_line: object) -> str:
    return f"gpt2lab: warning: {message}\n"
