"""A report on a user's own kernels alone: each by itself, and then all of them in the model."""

import difflib
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import traffic
from gpt2lab.measure.kernel.case import Case, case_for, first_allowed
from gpt2lab.measure.kernel.check import check_on_each_device
from gpt2lab.measure.recorded.own import (
    ModelRow,
    OwnKernel,
    OwnModels,
    code_hash,
    companions,
    key_of,
    main_case,
    own_sources,
)
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.recorded.store import load_recording, recordings
from gpt2lab.measure.results import Sweep
from gpt2lab.measure.sources import EstimatedSource
from gpt2lab.ops.call import emulator_for, why_not_at
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import listing_device
from gpt2lab.ops.variant import Variant
from gpt2lab.report.document import (
    Analysis,
    Commands,
    Heading,
    Listing,
    Marked,
    Paragraph,
    Part,
    Picture,
    Row,
    Table,
    code,
)
from gpt2lab.report.tables import Cells, number, percent, settings_text
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.shapes import ShapeDevice
from gpt2lab.views import plot_estimate, sweep_map

_COUNTERS = ("load sectors", "store sectors", "shared load wavefronts", "bank conflicts", "DRAM MB read", "L2 hit rate")
_RESOURCES = ("registers", "shared bytes", "occupancy", "achieved occupancy", "waits for memory", "waits at barriers")
_ALIKE = 0.03  # a pair whose gain is this near the product of their own has no effect on each other


def recording_of(kernels: Sequence[Variant], source: str | Path | None) -> Recording | None:
    """The file that is named, or else the recording, of a GPU that is named, that has most of them as they are now."""
    named = None if source is None else load_recording(source)
    if named and (isinstance(source, Path) or Path(source or "").is_file()):
        return named

    def held(recording: Recording) -> int:
        stored = [(recording.own_kernels.get(key_of(each)), each) for each in kernels]
        return sum(1 + 10 * _is_current(found.code, each, recording) for found, each in stored if found)

    return max(
        (each for each in recordings() if held(each) and each.gpu == (named or each).gpu), key=held, default=None
    )


def report(kernels: Sequence[Variant], recording: Recording | None) -> list[Part]:
    parts: list[Part] = [
        Heading(1, f"My kernels on {recording.gpu}" if recording else "My kernels"),
        _origin(recording),
    ]
    for kernel in kernels:
        parts += _kernel(kernel, recording)
    files = " ".join(f"--kernels {shlex.quote(Path(each.file).name)}" for each in kernels)
    return [
        *parts,
        Heading(2, "The whole model"),
        *_models(kernels, recording),
        Heading(2, "How to reproduce it"),
        Commands(f"# On the GPU:\ngpt2lab record {files}\n# Anywhere:\ngpt2lab report report.pdf {files}"),
    ]


def _origin(recording: Recording | None) -> Paragraph:
    if recording is None:
        return Paragraph(
            Marked(
                "No recording holds these kernels, so this report lacks their hardware counters and sweeps, and the "
                "whole model. Its checks and counts are emulated, and its times are estimated. On a GPU, run "
                "`gpt2lab record --kernels`."
            )
        )
    return Paragraph(
        f"The figures come from the recording {recording.path.name}, last written on {recording.date}, with NVRTC "
        f"{recording.nvrtc}. Times are medians, in microseconds (us). Counters are Nsight Compute's."
    )


def _kernel(variant: Variant, recording: Recording | None) -> Iterator[Part]:
    name, stored = key_of(variant), recording.own_kernels.get(key_of(variant)) if recording else None
    yield Heading(2, name)
    settings = f", with {settings_text(variant.settings)}" if variant.settings else ""
    summary = op_of(variant).summary.replace("`", "")
    yield Paragraph(f"The op: {summary} This kernel runs in {main_case(variant).precision}{settings}.")
    if recording and not (stored and _is_current(stored.code, variant, recording)):
        why = "has changed since it was recorded" if stored else "is not in the recording"
        yield Paragraph(
            Marked(f"This kernel {why}, so its time is estimated. On a GPU, run `gpt2lab record --kernels`.")
        )
        stored = None
    yield from _source(variant)
    for header, text in list(own_sources(variant).items())[1:]:
        yield Paragraph(f"Its header {header}:")
        yield Listing(text.strip("\n"), "cuda")

    yield Heading(3, "Correctness")
    checks = stored.checks if stored else check_on_each_device(variant, "emulator")
    for check in checks:
        verdict = check.message.replace(variant.file, Path(variant.file).name)
        yield Paragraph(f"Right: {_unbroken(verdict)}") if check else Listing(f"Wrong: {verdict}", "text")
    if not all(checks):
        yield Paragraph("A wrong kernel gets no time.")
    elif stored and recording:
        yield from _measured(variant, stored, recording)
    else:
        yield from _emulated(variant)
        yield from _estimated(variant)
    yield Analysis(f"why {variant.name} is as fast as it is, and what limits it")


def _is_current(recorded: str, variant: Variant, recording: Recording) -> bool:
    return recorded == code_hash(main_case(variant), recording.architecture)


def _source(variant: Variant) -> Iterator[Part]:
    source, op = variant.source or "", op_of(variant)
    if variant.parent not in [each.name for each in op.variants]:
        yield Heading(3, "Source")
        yield Paragraph("It was written from a blank file, so all of it is new.")
        yield Listing(source.strip("\n"), "cuda")
        return
    parent = op.variant(variant.parent or "")
    names = f"{parent.name}.cu", Path(variant.file).name
    lines = difflib.unified_diff((parent.source or "").splitlines(), source.splitlines(), *names, lineterm="")
    yield Heading(3, f"What changed since {parent.name}")
    yield Listing("\n".join(lines) or "Nothing in its source.", "diff")


def _beside(main: Case, device: Device) -> dict[str, Case]:
    """It and its companions, each with what it is."""
    roles = [("baseline", main.op.variants[0].name), ("parent", main.variant.parent)]
    cases = {}
    for case in companions(main, device):
        role = " and ".join(role for role, name in roles if name == case.variant.name) or "the lab's best"
        cases[f"{case.variant.name} ({role})"] = case
    return cases | {main.variant.name: main}


def _measured(variant: Variant, stored: OwnKernel, recording: Recording) -> Iterator[Part]:
    main, cells, op, name = main_case(variant), Cells(recording), op_of(variant), key_of(variant)
    card = listing_device(recording.architecture)
    yield Heading(3, "Time")
    rows = []
    shapes = {label: shape for label in op.real_shapes if not why_not_at(variant, shape := op.shape(label))}
    for label, shape in (shapes or {op.describe(main.shape): main.shape}).items():
        cases = _beside(case_for(variant, shape, main.precision), card)
        times = {
            each: found.microseconds for each, case in cases.items() if (found := recording.find("benchmark", case))
        }
        for each, time in times.items():
            speedup = number(time / times[variant.name]) if variant.name in times else "-"
            figures = cells.row(("us", "GB/s", "TFLOP/s", "% of copy"), cases[each])
            rows.append({"Shape": label, "Kernel": each, **figures, "Times as long as mine": speedup})
    if rows:
        yield Paragraph("The shapes are GPT-2 124M's. GB/s counts the fewest bytes that the op can move.")
        yield Table(f"{name} times", rows)
    yield Heading(3, "Counters")
    yield Paragraph(
        f"At {op.describe(main.shape)}. The waits are shares of a warp's cycles. Sectors and wavefronts count what "
        "warps load and store, and leave out what Hopper's TMA and wgmma move for them."
    )
    cases = {label: case for label, case in _beside(main, card).items() if recording.find("benchmark", case)}
    for what, columns in ("counters", _COUNTERS), ("resources", _RESOURCES):
        table = Table(
            f"{name} {what}", [{"Kernel": label, **cells.row(columns, case)} for label, case in cases.items()]
        )
        yield from [table] if cases and len(table.columns) > 1 else []
    yield from (Paragraph(f"Note: {note}") for note in stored.notes)
    yield Heading(3, "Sweep")
    yield from _sweep(name, stored.sweep)


def _sweep(name: str, sweep: Sweep | None) -> Iterator[Part]:
    if sweep is None:
        yield Paragraph(Marked("It declares no values to sweep. A line such as `set TILE = 32, 16, 8` does that."))
        return
    if sweep.best and sum(row.microseconds is not None for row in sweep.rows) > 1:
        yield Picture(f"{name} sweep map", sweep_map(sweep))
    rows: list[Row] = [
        {
            "Settings": settings_text(row.settings),
            "us": number(row.microseconds),
            "registers": number(row.registers),
            "spilled bytes": number(row.spill_bytes),
            "occupancy": percent(row.occupancy),
            "Failure": row.failure or "",
        }
        for row in sorted(sweep.rows, key=lambda row: row.microseconds or math.inf)
    ]
    yield Table(f"{name} sweep", rows)


def _emulated(variant: Variant) -> Iterator[Part]:
    op, rows = op_of(variant), []
    small = first_allowed(variant, [op.teaching_shape, *reversed(op.awkward_shapes), *op.large_shapes])
    for label, case in _beside(small, emulator_for(variant)).items():
        counts = traffic(case.variant, "emulator", shape=case.shape, precision=case.precision)
        columns = "global_load_sectors", "global_store_sectors", "atomics", "shared_load_wavefronts", "bank_conflicts"
        copied = {"copy engine bytes": number((counts.bulk_load_bytes or 0) + (counts.bulk_store_bytes or 0) or None)}
        rows.append(
            {"Kernel": label, **{each.replace("_", " "): number(getattr(counts, each)) for each in columns}} | copied
        )
    yield Heading(3, "Counts")
    yield Paragraph(f"Emulated, at {op.describe(small.shape)}.")
    yield Table(f"{key_of(variant)} counts", rows)


def _estimated(variant: Variant) -> Iterator[Part]:
    main, source = main_case(variant), EstimatedSource()
    yield Heading(3, "Estimated time")
    try:
        own = source.time(main)
    except LabError as error:
        yield Paragraph(f"There is none: {error}")
        return
    rows = []
    for label, case in _beside(main, ShapeDevice(source.rates.card)).items():
        with suppress(LabError):  # the lab's best may be a library's kernel
            each = source.time(case)
            ratio = {"Times as long as mine": number(each.microseconds / own.microseconds)}
            rows.append(
                {"Kernel": label, "Estimated us": number(each.microseconds), **ratio, "Bound by": each.bottleneck}
            )
    yield Paragraph(f"Estimated for the {own.gpu}, at {main.op.describe(main.shape)}. None of these was measured.")
    yield Table(f"{key_of(variant)} estimates", rows)
    yield Picture(f"{key_of(variant)} limits", plot_estimate(own))


def _models(kernels: Sequence[Variant], recording: Recording | None) -> Iterator[Part]:
    studies = recording.own_models if recording else ()
    found = False
    for study in studies:
        assert recording is not None
        current = {key_of(each) for each in kernels if _is_current(study.codes.get(key_of(each), ""), each, recording)}
        rows = [row for row in study.rows if current.issuperset(row.kernels)]
        if len(rows) > 1:
            found = True
            yield from _study(study, rows)
    if not found:
        lacks = (
            "There are no times of the model with these kernels as they are now. On a GPU, `gpt2lab record --kernels`"
        )
        yield Paragraph(Marked(f"{lacks} takes them, for the ops that prefill or decode runs."))
    yield Analysis("which kernels matter to the model, and why some help or hinder each other")


def _study(study: OwnModels, rows: list[ModelRow]) -> Iterator[Part]:
    start, by_kernels = rows[0], {frozenset(row.kernels): row for row in rows}
    phases = {"Prefill": "prefill_microseconds", "Decode": "decode_microseconds"}

    def speedup(row: ModelRow, field: str) -> float:
        return getattr(start, field) / getattr(row, field)

    def cells(label: str, row: ModelRow) -> Row:
        pairs = (
            (f"{phase} us", getattr(row, field), f"{phase} speedup", speedup(row, field))
            for phase, field in phases.items()
        )
        return {"Kernels": label} | {
            key: number(value) for a, us, b, ratio in pairs for key, value in ((a, us), (b, ratio))
        }

    yield Paragraph(
        f"GPT-2 124M in {study.precision}: a prefill of 1 x {study.tokens:,} tokens, and a decode step at batch 1 as a "
        "CUDA graph. The start has the baseline's kernel for each op of mine, and the lab's fastest for the others."
    )
    labels = [code(*row.kernels, between=" + ") if row.kernels else "the start" for row in rows]
    yield Table(f"model in {study.precision}", [*map(cells, labels, rows), cells("the lab's fastest", study.fastest)])
    yield from (Paragraph(f"Note: {note}") for note in study.notes)

    pairs: list[Row] = []
    for both, (phase, field) in itertools.product((row for row in rows if len(row.kernels) == 2), phases.items()):
        first, second = (speedup(by_kernels[frozenset([each])], field) for each in both.kernels)
        ratio = speedup(both, field) / (first * second)
        verdict = (
            "no effect"
            if abs(ratio - 1) <= _ALIKE
            else "they help each other"
            if ratio > 1
            else "they hinder each other"
        )
        alone = {"Alone": f"{number(first)} x {number(second)}", "Together": number(speedup(both, field))}
        pairs.append(
            {
                "Pair": code(*both.kernels, between=" + "),
                "Phase": phase.lower(),
                **alone,
                "Ratio": number(ratio),
                "Finding": verdict,
            }
        )
    if pairs:
        yield Heading(3, "Which help or hinder each other")
        yield Paragraph(
            "The ratio is a pair's speedup over the product of their own. It is above 1 where each shortens "
            "another part of the time, and so makes the other's part a larger share. It is below 1 where they save the "
            f"same time, or where one is a slowdown that hides the other's gain. Within {_ALIKE:.0%} of 1 is no effect."
        )
        yield Table(f"pairs in {study.precision}", pairs)


def _unbroken(text: str) -> str:
    """A line would break at the hyphen of 2.0e-04, and does not at a minus sign."""
    return re.sub(r"(?<=\de)-(?=\d)", "\N{MINUS SIGN}", text)
