"""gpt2lab bench: time the whole model, or single kernels."""

import argparse
from dataclasses import asdict
from itertools import groupby
from typing import Any

from gpt2lab._errors import KernelError, LabError
from gpt2lab.cli._arguments import (
    Commands,
    add_command,
    add_json,
    add_kernels,
    chosen_variants,
    note,
    show_json,
    show_table,
)
from gpt2lab.cli._models import add_use, parse_use
from gpt2lab.measure._instruments import benchmark
from gpt2lab.measure._peers import PEER, PEER_PARTS, time_peers
from gpt2lab.measure._results import Benchmark
from gpt2lab.measure._workloads import time_workloads
from gpt2lab.model._config import Config
from gpt2lab.model._load import random_model
from gpt2lab.ops._call import why_not_at
from gpt2lab.ops._catalogue import op_named
from gpt2lab.runtime._devices import gpu, why_no_gpu

_RATE_UNITS = {"gb_s": "GB/s", "tflops": "TFLOP/s", "tokens_s": "tokens/s"}


def register(commands: Commands) -> None:
    parser = add_command(commands, "bench", run, "time GPT-2's prefill and decode, or single kernels")
    add_kernels(parser, default="the whole model")
    parser.add_argument("--peers", action="store_true", help="time PyTorch on the same workloads, and give the ratios")
    parser.add_argument(
        "--pytorch",
        nargs="*",
        choices=PEER_PARTS,
        metavar="PART",
        help=f"time PyTorch alone: any of {', '.join(PEER_PARTS)} (default: all)",
    )
    add_use(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.pytorch is not None:
        return _bench_pytorch(arguments)
    if not arguments.kernels:
        return _bench_workloads(arguments)
    if arguments.peers or arguments.use:
        raise LabError("--peers and --use are for the whole model. Leave them out, or name no kernel.")
    return _bench_kernels(arguments)


def _bench_pytorch(arguments: argparse.Namespace) -> int:
    if arguments.kernels or arguments.peers or arguments.use:
        raise LabError("--pytorch times PyTorch alone. Leave out kernels, --peers and --use.")
    parts = arguments.pytorch or PEER_PARTS
    note(f"Timing PyTorch: {', '.join(parts)}.")
    times = time_peers(parts).values()
    if arguments.json:
        show_json([asdict(time) for time in times])
        return 0
    show_table(
        [
            {
                "name": time.name,
                "us": f"{time.microseconds:,.1f}",
                "rate": ", ".join(f"{rate:,.1f} {_RATE_UNITS[name]}" for name, rate in time.rates.items()),
                "origin": f"live, {time.gpu}, PyTorch {time.pytorch}",
            }
            for time in times
        ]
    )
    return 0


def _bench_workloads(arguments: argparse.Namespace) -> int:
    preset, settings = parse_use(arguments.use)
    model = random_model(Config(), device="cuda").using(preset, **settings)
    peers = {}
    if arguments.peers:
        note(f"Timing PyTorch ({PEER}). Its compilation takes a minute or two.")
        peers = time_peers()
    note(f"Timing {model!r}.")

    results: list[dict[str, Any]] = []
    for workload, time in time_workloads(model).items():
        results.append({"workload": workload, **asdict(time)})
        if f"{PEER}/{workload}" in peers:
            peer = peers[f"{PEER}/{workload}"].microseconds
            results[-1] |= {"peer_microseconds": peer, "speedup": peer / time.microseconds}
    if arguments.json:
        show_json(results)
    else:
        show_table([_workload_row(result) for result in results])
    return 0


def _workload_row(result: dict[str, Any]) -> dict[str, str]:
    row = {"workload": result["workload"], "us": f"{result['microseconds']:,.1f}", "spread": f"{result['spread']:,.1f}"}
    if "speedup" in result:
        row |= {f"{PEER} us": f"{result['peer_microseconds']:,.1f}", "speedup": f"{result['speedup']:.2f}"}
    return row | {"origin": f"{result['origin']}, {result['gpu']}"}


def _bench_kernels(arguments: argparse.Namespace) -> int:
    """A shape at a time, so that an op's variants stand side by side and share one reference."""
    results, status = [], 0
    device = None if why_no_gpu() else gpu()  # with no GPU, any variant may have a recorded time
    for name, group in groupby(chosen_variants(arguments.kernels, device), lambda variant: variant.op):
        op, variants = op_named(name), list(group)
        for shape in op.real_shapes:
            note(f"Timing {name}, {shape}.")
            for variant in variants:
                if reason := why_not_at(variant, op.shape(shape)):
                    note(f"Skipped: {reason}")
                    continue
                try:
                    results.append(benchmark(variant, shape=shape))
                except KernelError as error:
                    note(str(error))
                    status = 1
                except LabError as error:
                    if device:
                        raise
                    note(f"Skipped: {error}")
    if not results and status == 0:
        raise LabError("None of these kernels has a time, for the reasons above. Run `gpt2lab record` on a GPU.")
    if arguments.json:
        show_json([asdict(result) for result in results])
    elif results:
        show_table([_kernel_row(result) for result in results])
    return status


def _kernel_row(result: Benchmark) -> dict[str, str]:
    return {
        "kernel": f"{result.op}={result.variant}",
        "shape": op_named(result.op).describe(result.shape),
        "precision": result.precision,
        "L2": result.l2,
        "us": f"{result.microseconds:,.1f}",
        "spread": f"{result.spread:,.1f}",
        "GB/s": f"{result.gigabytes_per_second:,.0f}",
        "TFLOP/s": f"{result.teraflops:,.1f}",
        "origin": f"{result.origin}{', stale' if result.stale else ''}, {result.gpu}",
    }
