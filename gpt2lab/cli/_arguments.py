"""The parser, and the arguments that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

from gpt2lab._errors import LabError
from gpt2lab.cli._output import note
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._catalogue import variant, variants
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._cublas import library_path
from gpt2lab.runtime._device import Device


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, as every other error is reported."""

    def error(self, message: str) -> NoReturn:
        raise LabError(f"{message}. See `{self.prog} --help`.")


Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


def add_command(commands: Commands, name: str, run: Callable[[argparse.Namespace], int], summary: str) -> Parser:
    """Flags are never abbreviated, so that adding one cannot break a command line that worked."""
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_kernels(parser: Parser, default: str) -> None:
    summary = f"one variant, or all of an op's (default: {default})"
    parser.add_argument("kernels", metavar="OP[=VARIANT]", nargs="*", help=summary)


def chosen_variants(kernels: Sequence[str], device: Device | None) -> list[Variant]:
    """The variants named, or all. One that the device cannot run is an error if it is named, and else is skipped."""
    named: dict[Variant, bool] = {}
    for kernel in kernels:
        op, equals, name = kernel.partition("=")
        for each in [variant(op, name)] if equals else variants(op):
            named[each] = named.get(each, False) or bool(equals)

    chosen = []
    for each in named or variants():
        reason = _why_not(each, device) if device else None
        if reason is None:
            chosen.append(each)
        elif named.get(each):
            raise LabError(reason)
        else:
            note(f"Skipped: {reason}")
    if not chosen:
        raise LabError("None of these kernels can run here, for the reasons above. Name others.")
    return chosen


def _why_not(variant: Variant, device: Device) -> str | None:
    reason = why_not_on(variant, device)
    if reason is None and variant.source is None:
        try:
            library_path()
        except LabError as error:
            return f"{variant.op}/{variant.name} cannot run. {error}"
    return reason
