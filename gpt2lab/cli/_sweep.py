"""gpt2lab sweep: time a kernel at each combination of its parameters."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict

from gpt2lab._errors import LabError
from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.measure._instruments import sweep
from gpt2lab.ops._catalogue import variant
from gpt2lab.ops._precision import PRECISIONS


def register(commands: Commands) -> None:
    parser = add_command(commands, "sweep", run, "time a kernel at each combination of its parameters")
    parser.add_argument("kernel", metavar="OP=VARIANT")
    parser.add_argument(
        "--parameter",
        metavar="NAME=A,B",
        action="append",
        default=[],
        help="sweep only the parameters named so, over these values; may be repeated (default: all, as declared)",
    )
    parser.add_argument("--shape", help="a real shape's name, or the sizes as in 4096,768,768 (default: the first)")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16 if the variant has it")
    parser.add_argument("--save", action="store_true", help="let the preset `fastest` use the winner on this GPU")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    op, equals, name = arguments.kernel.partition("=")
    if not equals:
        raise LabError(f"Name one kernel as OP=VARIANT, such as matmul=pipelined, not {arguments.kernel!r}.")
    shape = arguments.shape
    result = sweep(
        variant(op, name),
        shape=_numbers(shape, "--shape") if shape and shape[0].isdigit() else shape,
        precision=arguments.precision,
        parameters=_grid(arguments.parameter) or None,
        save=arguments.save,
    )
    best = result.best
    if arguments.json:
        show_json(asdict(result) | {"best": best and best.settings, "rank_correlation": result.rank_correlation})
    else:
        show(str(result))
    if arguments.save:
        note(f"Saved the winner for {result.gpu}.")
    return 0 if best else 1


def _grid(parameters: Sequence[str]) -> dict[str, list[int]]:
    grid = {}
    for name, _, values in (parameter.partition("=") for parameter in parameters):
        if name in grid:
            raise LabError(f"{name} is given twice. List its values once, as {name}=A,B.")
        grid[name] = _numbers(values, f"--parameter {name}")
    return grid


def _numbers(text: str, flag: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise LabError(f"{flag} needs whole numbers with commas between them, not {text!r}.") from None
