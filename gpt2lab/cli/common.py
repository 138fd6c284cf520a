"""What the commands share: the parser, common arguments, and printing.

Results go to standard output, and everything else to standard error.
"""

import argparse
import io
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from gpt2lab.course.kernel_files import load_variant
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import ShapeLike
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.catalogue import variant, variants
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.cublas import library_path
from gpt2lab.runtime.device import Device

_WORDS = {"true": True, "false": False, "none": None}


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
    summary = f"one variant, or all of an op's, or a FILE.cu of your own (default: {default})"
    parser.add_argument("kernels", metavar="OP[=VARIANT]", nargs="*", help=summary)


def add_shape(parser: Parser, summary: str) -> None:
    forms = "a real shape's name, the sizes as in 512,512,512, or names as in B=1,T=256,H=2,D=64,window=32"
    parser.add_argument("--shape", type=_shape, help=f"{summary}: {forms}")


def _shape(text: str) -> ShapeLike:
    parts = [part.strip() for part in text.split(",")]
    if all("=" in part for part in parts):
        return {
            name.strip(): word_or_number(value.strip()) for name, _, value in (part.partition("=") for part in parts)
        }
    return [int(part) for part in parts] if all(part.isdecimal() for part in parts) else text


def word_or_number(text: str) -> Any:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"\d*\.\d+|\d+e-?\d+", text) else _WORDS.get(text.lower(), text)


def is_kernel_file(text: str) -> bool:
    return text.lower().endswith(".cu")


def named_variant(text: str) -> Variant:
    """Of OP=VARIANT or FILE.cu."""
    if is_kernel_file(text):
        return load_variant(text)
    op, equals, name = text.partition("=")
    if not equals:
        raise LabError(f"Name one kernel as OP=VARIANT, such as matmul=tiled, or as FILE.cu, not {text!r}.")
    return variant(op, name)


def chosen_variants(kernels: Sequence[str], device_for: Callable[[Variant], Device] | None) -> list[Variant]:
    """The variants named, or all. One that its device cannot run is an error if it is named, and else is skipped."""
    named: dict[Variant, bool] = {}
    for kernel in kernels:
        is_one = "=" in kernel or is_kernel_file(kernel)
        for each in [named_variant(kernel)] if is_one else variants(kernel):
            named[each] = named.get(each, False) or is_one

    chosen = []
    for each in named or variants():
        reason = _why_not(each, device_for(each)) if device_for else None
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


def tolerate_any_console() -> None:
    """A character that the console's encoding lacks is printed as an escape, where it would have raised."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def show(text: str, end: str = "\n") -> None:
    """Print a result."""
    print(text, end=end, flush=True)


def note(text: str) -> None:
    """Print progress, or a remark on a result."""
    print(text, file=sys.stderr, flush=True)


def show_json(result: Any) -> None:
    """Print a result as one line of ASCII JSON, which means the same in any console encoding."""
    show(json.dumps(_finite(result)))


def show_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows of text under their keys. Columns of numbers are aligned to the right."""
    from tabulate import tabulate

    columns = zip(*(row.values() for row in rows), strict=True)
    alignment = ["right" if all(re.fullmatch(r"[\d.,]+", cell) for cell in column) else "left" for column in columns]
    show(tabulate(rows, "keys", colalign=alignment, disable_numparse=True))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
