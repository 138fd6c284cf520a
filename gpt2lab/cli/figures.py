"""The commands that time, keep and write up a GPU's figures: `bench`, `record` and `report`."""

import argparse
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from gpt2lab.checkpoints.config import Config
from gpt2lab.cli.common import (
    Commands,
    Parser,
    add_command,
    add_json,
    add_kernels,
    chosen_variants,
    note,
    show,
    show_json,
    show_table,
)
from gpt2lab.cli.models import DEFAULT_PROMPT, add_use, parse_use
from gpt2lab.course.kernel_files import load_variants
from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.comparison import Agreement, agreement
from gpt2lab.measure.instruments import benchmark
from gpt2lab.measure.recorded.jobs import PARTS
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.recorded.store import load_recording
from gpt2lab.measure.results import Benchmark
from gpt2lab.measure.whole_model.peers import PEER, PEER_PARTS, time_peers
from gpt2lab.measure.whole_model.workloads import OTHER_WORKLOADS, WORKLOADS
from gpt2lab.model.model import load, random_model
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import op_named
from gpt2lab.runtime.detection import gpu, why_no_gpu

_RATE_UNITS = {"gb_s": "GB/s", "tflops": "TFLOP/s", "tokens_s": "tokens/s"}


def _register_bench(commands: Commands) -> None:
    parser = add_command(commands, "bench", _run_bench, "time what a user of GPT-2 waits for, or single kernels")
    add_kernels(parser, default="the whole model")
    parser.add_argument(
        "--workload",
        action="append",
        choices=WORKLOADS | OTHER_WORKLOADS,
        metavar="NAME",
        help=f"time only this one; may be repeated: {', '.join(WORKLOADS | OTHER_WORKLOADS)}",
    )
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


def _run_bench(arguments: argparse.Namespace) -> int:
    if arguments.pytorch is not None:
        return _bench_pytorch(arguments)
    if not arguments.kernels:
        return _bench_workloads(arguments)
    if arguments.peers or arguments.use or arguments.workload:
        raise LabError("--peers, --use and --workload are for the whole model. Leave them out, or name no kernel.")
    return _bench_kernels(arguments)


def _bench_pytorch(arguments: argparse.Namespace) -> int:
    if arguments.kernels or arguments.peers or arguments.use or arguments.workload:
        raise LabError("--pytorch times PyTorch alone. Leave out kernels, --peers, --use and --workload.")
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
    by_default = [name for name in WORKLOADS if not peers or f"{PEER}/{name}" in peers]
    for name in dict.fromkeys(arguments.workload or by_default):
        workload = (WORKLOADS | OTHER_WORKLOADS)[name]
        if reason := workload.why_not_on(model.weights.device):
            if arguments.workload:
                raise LabError(reason)
            note(f"Skipped {name}. {reason}")
            continue
        has_own_model = workload.reads_text or name in OTHER_WORKLOADS
        time = workload.time(workload.model(preset, **settings) if has_own_model else model)
        results.append({"workload": name, **asdict(time)})
        if f"{PEER}/{name}" in peers:
            peer = peers[f"{PEER}/{name}"].microseconds
            results[-1] |= {"peer_microseconds": peer, "speedup": peer / time.microseconds}
        elif peers:
            results[-1] |= {"peer_microseconds": None, "speedup": None}
    if arguments.json:
        show_json(results)
    else:
        show_table([_workload_row(result) for result in results])
    return 0


def _workload_row(result: dict[str, Any]) -> dict[str, str]:
    row = {"workload": result["workload"], "us": f"{result['microseconds']:,.1f}", "spread": f"{result['spread']:,.1f}"}
    if "speedup" in result:
        peer, speedup = result["peer_microseconds"], result["speedup"]
        row |= {f"{PEER} us": f"{peer:,.1f}" if peer else "-", "speedup": f"{speedup:.2f}" if peer else "-"}
    return row | {"origin": f"{result['origin']}, {result['gpu']}"}


def _bench_kernels(arguments: argparse.Namespace) -> int:
    """A shape at a time, so that an op's variants stand side by side and share one reference."""
    results, status = [], 0
    device = None if why_no_gpu() else gpu()  # with no GPU, any variant may have a recorded time
    for name, group in groupby(
        chosen_variants(arguments.kernels, (lambda _: device) if device else None), lambda variant: variant.op
    ):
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


def _register_record(commands: Commands) -> None:
    parser = add_command(
        commands, "record", _run_record, "keep this GPU's figures in a file, for machines that have none"
    )
    parser.add_argument("path", metavar="PATH", nargs="?", help="a file or a folder (default: your own recordings)")
    parser.add_argument("--part", action="append", choices=PARTS, help="record only this part; may be repeated")
    parser.add_argument("--op", help="record only this op's kernels")
    parser.add_argument("--stale-only", action="store_true", help="record only what is stale or missing")
    parser.add_argument("--text", metavar="FILE", help="record the perplexity of this text, by window and sinks")
    parser.add_argument("--model", default="gpt2", help="the model that scores --text (default: gpt2)")
    _add_own_kernels(parser, "record your own kernels, and no part unless it is named")
    add_json(parser)


def _add_own_kernels(parser: Parser, summary: str) -> None:
    summary += ": a .cu file or a folder of them; may be repeated"
    parser.add_argument("--kernels", metavar="PATH", action="append", default=[], help=summary)


def _run_record(arguments: argparse.Namespace) -> int:
    report = record(
        arguments.path,
        parts=arguments.part,
        op=arguments.op,
        stale_only=arguments.stale_only,
        text=arguments.text,
        model=arguments.model,
        kernels=load_variants(arguments.kernels),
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


def _register_report(commands: Commands) -> None:
    parser = add_command(commands, "report", _run_report, "write up a GPU's figures as HTML, PDF or Markdown")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="report.html", help=".html, .pdf or .md (default: report.html)"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--recording", help="a recording's file, or part of its GPU's name (default: the preferred)")
    source.add_argument("--measure", action="store_true", help="run `gpt2lab record` on this GPU first, and use that")
    parser.add_argument("--model", help="also compare the two presets' predictions and text on this model, on the GPU")
    parser.add_argument("--prompt", help=f'what --model continues (default: "{DEFAULT_PROMPT}")')
    _add_own_kernels(parser, "write about your own kernels alone")
    parser.add_argument("--force", action="store_true", help="replace an earlier report, with any edits to it")
    add_json(parser)


def _run_report(arguments: argparse.Namespace) -> int:
    from gpt2lab.report import own_kernels, sections
    from gpt2lab.report.writer import check_destination, write_report

    path = Path(arguments.file)
    check_destination(path, force=arguments.force)
    if arguments.measure and (reason := why_no_gpu()):
        raise LabError(f"--measure needs a GPU, and {reason} Leave it out to report on a recording.")
    kernels = load_variants(arguments.kernels)
    if kernels and (arguments.model or arguments.prompt):
        raise LabError("--model and --prompt compare the lab's presets. Leave them out, or leave out --kernels.")
    agreed = _agreement(arguments.model, arguments.prompt)
    measured = record(kernels=kernels) if arguments.measure else None
    failures = measured.failures if measured else {}
    for entry, reason in failures.items():
        note(f"Failed: {entry}: {reason}")

    source = measured.path if measured else arguments.recording
    recording: Recording | None
    if kernels:
        recording = own_kernels.recording_of(kernels, source)
        parts = own_kernels.report(kernels, recording)
        if recording is None:
            note("No recording holds these kernels, so their times are estimated. On a GPU: gpt2lab record --kernels")
    else:
        if (recording := load_recording(source)).is_empty:
            raise LabError(f"{recording.path} holds no figures to report. Run `gpt2lab record`, or name another one.")
        parts = sections.report(recording, measured, agreed)
    files = write_report(parts, path, force=arguments.force)
    if arguments.json:
        origin = {"recording": recording and str(recording.path), "gpu": recording and recording.gpu}
        show_json({"files": [str(file) for file in files], **origin})
    else:
        show(f"Wrote {path}" + (f", and {len(files) - 1} figures and tables in {files[1].parent}" if files[1:] else ""))
    return 1 if failures else 0


def _agreement(model: str | None, prompt: str | None) -> Agreement | None:
    if model is None:
        if prompt is not None:
            raise LabError("--prompt needs a model to continue it. Add --model gpt2.")
        return None
    if reason := why_no_gpu():
        raise LabError(f"--model runs both presets' kernels, which needs a GPU, and {reason} Leave it out.")
    return agreement(load(model, "cuda"), DEFAULT_PROMPT if prompt is None else prompt)


def register(commands: Commands) -> None:
    _register_bench(commands)
    _register_record(commands)
    _register_report(commands)
