"""A user's kernel, checked, counted and ranked among its op's shipped variants."""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from gpt2lab.emulator.analysis.traffic import SECTOR
from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.estimator import estimate_case
from gpt2lab.measure.instruments import benchmark, traffic
from gpt2lab.measure.kernel.case import ShapeLike, case_for, first_allowed
from gpt2lab.measure.kernel.check import Check, check_on_each_device, checking_device
from gpt2lab.measure.kernel.resources import Resources, resources
from gpt2lab.measure.kernel.traffic import why_not_emulated
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.recorded.store import recordings
from gpt2lab.measure.results import Benchmark, Estimate
from gpt2lab.measure.sources import EstimatedSource
from gpt2lab.ops.call import emulator_for, why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import variant_headers
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.detection import why_no_gpu
from gpt2lab.runtime.shapes import ShapeDevice

_SLOW_TO_COMPILE = "cutlass"
_Items = tuple[tuple[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class Rung:
    variant: str
    sectors: int | None = None  # global loads and stores, and an atomic's as both; emulated, like the next three
    wavefronts: int | None = None  # shared loads and stores
    bank_conflicts: int | None = None
    atomics: int | None = None
    benchmark: Benchmark | None  # live on a GPU; else recorded
    estimate: Estimate | None = None  # with no GPU, or for another card


@dataclass(frozen=True, kw_only=True)
class Ranking:
    variant: Variant
    checks: tuple[Check, ...]  # the emulator's, then the GPU's
    rungs: tuple[Rung, ...] = ()  # none for a wrong kernel. Fastest first, if it was timed or estimated
    notes: tuple[str, ...] = ()
    counted_at: str = ""  # the shape of the emulated counts
    resources: Resources | None = None

    @property
    def passed(self) -> bool:
        return all(self.checks)

    def rows(self) -> list[dict[str, str]]:
        def cell(number: float | None, form: str = ",") -> str:
            return "-" if number is None else format(number, form)

        def estimated(rung: Rung) -> dict[str, str]:
            time, limit = (rung.estimate.microseconds, rung.estimate.bottleneck) if rung.estimate else (None, "-")
            return {"estimated us": cell(time, ",.1f"), "bound by": limit}

        def measured(rung: Rung) -> dict[str, str]:
            time, is_stale = (rung.benchmark.microseconds, rung.benchmark.stale) if rung.benchmark else (None, False)
            return {"measured us": cell(time, ",.1f") + " (stale)" * is_stale}

        return [
            {
                "variant": rung.variant,
                **(estimated(rung) if any(each.estimate for each in self.rungs) else {}),
                **(measured(rung) if any(each.benchmark for each in self.rungs) else {}),
                "global sectors": cell(rung.sectors),
                "shared wavefronts": cell(rung.wavefronts),
                "bank conflicts": cell(rung.bank_conflicts),
                **({"atomics": cell(rung.atomics)} if any(each.atomics for each in self.rungs) else {}),
            }
            for rung in self.rungs
        ]

    def findings(self) -> list[str]:
        """Where the kernel stands, and where the table's figures come from."""
        if not self.rungs:
            return list(self.notes)
        op, by_name = op_of(self.variant), {rung.variant: rung for rung in self.rungs}
        own, parent = by_name[self.variant.name], by_name.get(self.variant.parent or "")
        lines = []
        if own.benchmark:
            times = [rung.benchmark.microseconds for rung in self.rungs if rung.benchmark]
            lines.append(f"By time it is {_place(own.benchmark.microseconds, times)}.")
            if parent and parent.benchmark:
                ratio = parent.benchmark.microseconds / own.benchmark.microseconds
                lines.append(f"It is {ratio:.2f} times as fast as {parent.variant}.")
        if guess := own.estimate:
            guesses = [rung.estimate.microseconds for rung in self.rungs if rung.estimate]
            lines.append(f"By estimated time it is {_place(guess.microseconds, guesses)}.")
            if parent and parent.estimate:
                ratio = parent.estimate.microseconds / guess.microseconds
                how = f"is {ratio:,.2f} times as fast" if ratio >= 1 else f"takes {1 / ratio:,.2f} times as long"
                lines.append(f"By their estimates it {how} as {parent.variant}.")
            lines += [
                guess.explanation,
                *(f"  {each.share:.0%} at line {each.line}: {each.text}" for each in guess.lines),
            ]
            lines.append(f"Estimates: {guess.gpu}, at {op.describe(guess.shape)}. {guess.error}")
        if own.sectors is not None:
            if own.atomics:
                lines.append("Its atomics count as a load and a store each. Those on one address also take turns.")
            lines.append(f"Counts: emulated, at {self.counted_at}.")
        timed = [rung.benchmark for rung in self.rungs if rung.benchmark]
        lines += dict.fromkeys(f"Times: {each.origin}, {each.gpu}, at {op.describe(each.shape)}." for each in timed)
        if used := self.resources:
            card = CARDS[used.architecture].name if used.architecture in CARDS else used.architecture
            lines.append(f"Compiled for {card}, at {op.describe(used.shape)}:")
            lines += [f"  {each}, grid {each.grid}, block {each.block}" for each in used.launches]
        return [*lines, *self.notes]


def try_out(
    variant: Variant, *, shape: ShapeLike | None = None, gpu: str | None = None, progress: bool = False
) -> Ranking:
    """The emulator goes first even where there is a GPU: it finds races, and names the line of a fault.

    `shape` is checked besides the default ones, and takes their place for times, counts and resources. Estimates and
    resources are those of the card `gpu`: by default this one, which needs no estimates, or an H100.
    """
    op, no_gpu, rungs, notes = op_of(variant), why_no_gpu(), [], _unused_parameters(variant)
    source = EstimatedSource(gpu or "H100") if gpu or no_gpu else None
    asked = None if shape is None else case_for(variant, shape)
    checks = check_on_each_device(variant)
    if all(checks) and asked and no_gpu and why_not_emulated(asked):
        notes.append(
            f"{op.describe(asked.shape)} is too large to emulate quickly, so it was neither checked nor counted."
        )
    elif all(checks) and asked:
        checks += check_on_each_device(variant, shape=asked.shape)
    if not all(checks):
        return Ranking(variant=variant, checks=tuple(checks))

    small = [op.teaching_shape, *reversed(op.awkward_shapes), *op.large_shapes, checks[0].shape]
    timed = asked or first_allowed(variant, [*op.real_shapes, *small])
    counted = asked if asked and not why_not_emulated(asked) else first_allowed(variant, small)
    recording = next((each for each in recordings() if each.find("benchmark", timed)), None) if no_gpu else None
    for each in with_progress(_ladder(variant, timed.precision, timed.shape, source), "ranking", progress):
        emulated = not why_not_on(each, emulator_for(each)) and not why_not_at(each, counted.shape)
        is_counted = emulated and (each is not variant or checks[0].device == "emulator")
        shapes = tuple(timed.shape.items()), tuple(counted.shape.items()) if is_counted else None
        try:
            rung = _rung(each, timed.precision, *shapes, tuple(variant_headers(each).texts.items()), recording)
        except LabError as error:
            if each is variant:
                raise
            notes.append(f"{each.name} is left out: {error}")
            continue
        try:
            rung = replace(rung, estimate=estimate_case(replace(timed, variant=each), source.rates)) if source else rung
        except LabError as error:
            notes += [f"{each.name} has no estimate: {error}"] * (each.source is not None)
        is_of_another_card = no_gpu and gpu and source and rung.benchmark and source.rates.gpu not in rung.benchmark.gpu
        rungs.append(replace(rung, benchmark=None) if is_of_another_card else rung)
    own = next(rung for rung in rungs if rung.variant == variant.name)
    if own.estimate or own.benchmark:
        times = {rung.variant: rung.estimate if own.estimate else rung.benchmark for rung in rungs}
        rungs.sort(key=lambda rung: time.microseconds if (time := times[rung.variant]) else math.inf)
    if no_gpu and not own.benchmark:
        notes.append(f"Measuring its time needs a GPU, and {no_gpu}")
    try:
        used = resources(variant, architecture=source.rates.card.architecture if source else None, shape=timed.shape)
    except LabError as error:
        used = None
        notes.append(f"It cannot run on that card at {op.describe(timed.shape)}: {error}")
    return Ranking(
        variant=variant,
        checks=tuple(checks),
        rungs=tuple(rungs),
        notes=tuple(notes),
        counted_at=op.describe(counted.shape),
        resources=used,
    )


def _unused_parameters(variant: Variant) -> list[str]:
    """A name that stands only where it is set may be a misspelling."""
    text = "\n".join([variant.source or "", *variant_headers(variant).texts.values()])
    inherited = op_of(variant).variant(variant.parent).parameters if variant.parent else {}
    unused = [
        name for name in variant.parameters if name not in inherited and len(re.findall(rf"\b{name}\b", text)) < 2
    ]
    return [f"{name} is set, and nothing uses it." for name in unused]


def _ladder(variant: Variant, precision: str, shape: dict[str, Any], source: EstimatedSource | None) -> list[Variant]:
    """The shipped variants that can stand beside it here, with the user's after its parent, or else last."""
    device, ladder = ShapeDevice(source.rates.card) if source and why_no_gpu() else checking_device("auto"), []
    for each in op_of(variant).variants:
        runs = precision in each.precisions and not why_not_on(each, device) and not why_not_at(each, shape)
        if each.name == variant.parent:
            ladder += [each, variant] if runs else [variant]
        elif runs and each.name != _SLOW_TO_COMPILE:
            ladder.append(each)
    return ladder if variant in ladder else [*ladder, variant]


@lru_cache(maxsize=128)
def _rung(
    variant: Variant,
    precision: str,
    shape: _Items,
    counted: _Items | None,
    headers: _Items,
    recording: Recording | None,
) -> Rung:
    """The headers are an argument so that the cache forgets a kernel when one of them is edited.

    A `recording` has the user's kernel, so the times beside it come from that GPU too.
    """
    try:
        timed = (recording.benchmark if recording else benchmark)(variant, shape=dict(shape), precision=precision)
    except LabError:
        if not why_no_gpu():
            raise
        timed = None  # no recording holds it
    if not counted:
        return Rung(variant=variant.name, benchmark=timed)
    counts = traffic(variant, "emulator", shape=dict(counted), precision=precision)
    return Rung(
        variant=variant.name,
        sectors=(counts.global_load_sectors or 0)
        + (counts.global_store_sectors or 0)
        + 2 * (counts.global_atomic_sectors or 0)
        + ((counts.bulk_load_bytes or 0) + (counts.bulk_store_bytes or 0)) // SECTOR,
        atomics=counts.atomics,
        wavefronts=(counts.shared_load_wavefronts or 0) + (counts.shared_store_wavefronts or 0),
        bank_conflicts=counts.bank_conflicts,
        benchmark=timed,
    )


def _place(own: float, everyone: list[Any]) -> str:
    ties = everyone.count(own) - 1
    return f"number {sum(each < own for each in everyone) + 1} of {len(everyone)}" + (
        f", level with {ties} more" if ties else ""
    )
