"""gpt2lab list: show the kernels."""

import argparse

from gpt2lab.cli._arguments import Commands, add_command, add_json, show_json, show_table
from gpt2lab.ops._catalogue import variants
from gpt2lab.ops._variant import Variant

_FIELDS = ("op", "name", "idea", "parent", "precisions", "min_arch", "parameters")


def register(commands: Commands) -> None:
    parser = add_command(commands, "list", run, "show each op's variants, in ladder order")
    parser.add_argument("op", metavar="OP", nargs="?", help="only this op")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    found = variants(arguments.op)
    if arguments.json:
        show_json([{field: getattr(each, field) for field in _FIELDS} for each in found])
    else:
        show_table([_row(each) for each in found])
    return 0


def _row(variant: Variant) -> dict[str, str]:
    return {
        "op": variant.op,
        "variant": variant.name,
        "precisions": " ".join(variant.precisions),
        "needs": f"sm_{variant.min_arch}" + (" only" if variant.max_arch == variant.min_arch else ""),
        "idea": variant.idea,
    }
