"""The commands for single kernels: `list`, `check`, `estimate`, `profile` and `sweep`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from gpt2lab.cli.common import (
    Commands,
    add_command,
    add_json,
    add_kernels,
    add_shape,
    chosen_variants,
    named_variant,
    note,
    show,
    show_json,
    show_table,
)
from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.rates import PUBLISHED
from gpt2lab.measure.instruments import estimate, sweep
from gpt2lab.measure.kernel.check import check, checking_device
from gpt2lab.measure.kernel.nsight import profile
from gpt2lab.ops.catalogue import variants
from gpt2lab.ops.variant import PRECISIONS, Variant

_FIELDS = ("op", "name", "idea", "parent", "precisions", "min_arch", "parameters")


def _register_list(commands: Commands) -> None:
    parser = add_command(commands, "list", _run_list, "show each op's variants, in ladder order")
    parser.add_argument("op", metavar="OP", nargs="?", help="only this op")
    add_json(parser)


def _run_list(arguments: argparse.Namespace) -> int:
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


def _register_check(commands: Commands) -> None:
    parser = add_command(
        commands, "check", _run_check, "compare kernels with their float64 references, in every precision"
    )
    add_kernels(parser, default="every variant")
    parser.add_argument(
        "--device",
        default="auto",
        help="cuda, emulator, or one card's, as in emulator:H100 (default: auto, which is cuda or else emulator)",
    )
    add_json(parser)


def _run_check(arguments: argparse.Namespace) -> int:
    report = note if arguments.json else show
    verdicts = []
    for chosen in chosen_variants(arguments.kernels, partial(checking_device, arguments.device)):
        for precision in chosen.precisions:
            verdict = check(chosen, arguments.device, precision=precision)
            report(f"{'ok  ' if verdict.passed else 'FAIL'}  {verdict.message}")
            verdicts.append(verdict)

    if arguments.json:
        show_json([asdict(verdict) for verdict in verdicts])
    passed = sum(verdict.passed for verdict in verdicts)
    note(f"{passed} of {len(verdicts)} checks passed.")
    return 0 if passed == len(verdicts) else 1


def _register_estimate(commands: Commands) -> None:
    parser = add_command(
        commands, "estimate", _run_estimate, "estimate a kernel's time and its bottleneck, with no GPU"
    )
    parser.add_argument("kernel", metavar="OP=VARIANT", help="such as matmul=tiled, or a FILE.cu of your own")
    add_shape(parser, "by default the op's first")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16, if the variant has it")
    parser.add_argument(
        "--gpu", default="H100", help=f"one of {', '.join(PUBLISHED)}, or a recorded card (default: H100)"
    )
    add_json(parser)


def _run_estimate(arguments: argparse.Namespace) -> int:
    result = estimate(named_variant(arguments.kernel), arguments.shape, arguments.precision, arguments.gpu)
    if arguments.json:
        show_json(asdict(result) | {"bottleneck": result.bottleneck})
    else:
        show(str(result))
    return 0


def _register_profile(commands: Commands) -> None:
    parser = add_command(
        commands, "profile", _run_profile, "save Nsight Compute's report of a kernel, with its source lines"
    )
    parser.add_argument("kernel", metavar="OP=VARIANT", help="such as matmul=tiled, or a FILE.cu of your own")
    parser.add_argument("--output", metavar="FILE", help="default: OP-VARIANT.ncu-rep")
    add_shape(parser, "by default the op's first")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16, if the variant has it")
    add_json(parser)


def _run_profile(arguments: argparse.Namespace) -> int:
    kernel = named_variant(arguments.kernel)
    path = f"{kernel.op}-{kernel.name}" if arguments.output is None else arguments.output
    result = profile(kernel, path, shape=arguments.shape, precision=arguments.precision)
    if arguments.json:
        show_json(asdict(result))
    else:
        show(result.command)
    note(f"Saved {result.path}. Open it with ncu-ui.")
    return 0


def _register_sweep(commands: Commands) -> None:
    parser = add_command(commands, "sweep", _run_sweep, "time a kernel at each combination of its parameters")
    parser.add_argument("kernel", metavar="OP=VARIANT", help="such as matmul=tiled, or a FILE.cu of your own")
    parser.add_argument(
        "--parameter",
        metavar="NAME=A,B",
        action="append",
        default=[],
        help="sweep only the parameters named so, over these values; may be repeated (default: all, as declared)",
    )
    add_shape(parser, "by default the op's first")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16 if the variant has it")
    parser.add_argument("--gpu", help="estimate the times for this card, such as T4, in place of measuring them")
    parser.add_argument("--save", action="store_true", help="let the preset `fastest` use the winner on this GPU")
    add_json(parser)


def _run_sweep(arguments: argparse.Namespace) -> int:
    result = sweep(
        named_variant(arguments.kernel),
        shape=arguments.shape,
        precision=arguments.precision,
        parameters=_grid(arguments.parameter) or None,
        gpu=arguments.gpu,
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


def register(commands: Commands) -> None:
    _register_list(commands)
    _register_check(commands)
    _register_estimate(commands)
    _register_profile(commands)
    _register_sweep(commands)
