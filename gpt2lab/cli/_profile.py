"""gpt2lab profile: save Nsight Compute's report of one kernel."""

import argparse
from dataclasses import asdict

from gpt2lab._errors import LabError
from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.measure._nsight import profile
from gpt2lab.ops._catalogue import variant
from gpt2lab.ops._precision import PRECISIONS


def register(commands: Commands) -> None:
    parser = add_command(commands, "profile", run, "save Nsight Compute's report of a kernel, with its source lines")
    parser.add_argument("kernel", metavar="OP=VARIANT", help="such as matmul=tiled")
    parser.add_argument("--output", metavar="FILE", help="default: OP-VARIANT.ncu-rep")
    parser.add_argument("--shape", help="a real shape's name, or sizes such as 512,512,512 (default: the op's first)")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16, if the variant has it")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    op, equals, name = arguments.kernel.partition("=")
    if not equals:
        raise LabError(f"Name one variant as OP=VARIANT, such as matmul=tiled, not {arguments.kernel!r}.")
    path = f"{op}-{name}" if arguments.output is None else arguments.output
    result = profile(variant(op, name), path, shape=_shape(arguments.shape), precision=arguments.precision)
    if arguments.json:
        show_json(asdict(result))
    else:
        show(result.command)
    note(f"Saved {result.path}. Open it with ncu-ui.")
    return 0


def _shape(text: str | None) -> str | list[int] | None:
    sizes = (text or "").split(",")
    return [int(size) for size in sizes] if all(size.strip().isdecimal() for size in sizes) else text
