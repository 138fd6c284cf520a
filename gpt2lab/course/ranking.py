"""A user's kernel, checked, counted and ranked among its op's shipped variants."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gpt2lab.errors import LabError
from gpt2lab.measure.instruments import benchmark, traffic
from gpt2lab.measure.kernel.check import Check, check_on_each_device, checking_device
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.results import Benchmark
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import variant_headers
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import why_no_gpu

_SLOW_TO_COMPILE = "cutlass"


@dataclass(frozen=True, kw_only=True)
class Rung:
    variant: str
    sectors: int | None = None  # global loads and stores; emulated, like the next two
    wavefronts: int | None = None  # shared loads and stores
    bank_conflicts: int | None = None
    benchmark: Benchmark | None  # live on a GPU; else recorded, which the user's kernel never is


@dataclass(frozen=True, kw_only=True)
class Ranking:
    variant: Variant
    checks: tuple[Check, ...]  # the emulator's, then the GPU's
    rungs: tuple[Rung, ...] = ()  # none for a wrong kernel. Fastest first if it was timed, and else in ladder order
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return all(self.checks)

    def rows(self) -> list[dict[str, str]]:
        def cell(number: float | None, form: str = ",") -> str:
            return "-" if number is None else format(number, form)

        return [
            {
                "variant": rung.variant,
                "us": cell(rung.benchmark.microseconds if rung.benchmark else None, ",.1f")
                + (" (stale)" if rung.benchmark and rung.benchmark.stale else ""),
                "global sectors": cell(rung.sectors),
                "shared wavefronts": cell(rung.wavefronts),
                "bank conflicts": cell(rung.bank_conflicts),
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
        if own.sectors is not None:
            sectors = [rung.sectors for rung in self.rungs if rung.sectors is not None]
            lines.append(f"By fewest global sectors it is {_place(own.sectors, sectors)}.")
            lines.append(f"Counts: emulated, at {op.describe(op.shape(op.teaching_shape))}.")
        timed = [rung.benchmark for rung in self.rungs if rung.benchmark]
        lines += dict.fromkeys(f"Times: {each.origin}, {each.gpu}, at {op.describe(each.shape)}." for each in timed)
        return [*lines, *self.notes]


def try_out(variant: Variant, *, progress: bool = False) -> Ranking:
    """The emulator goes first even where there is a GPU: it finds races, and names the line of a fault."""
    checks = check_on_each_device(variant)
    if not all(checks):
        return Ranking(variant=variant, checks=tuple(checks))

    (precision,) = variant.precisions
    op, no_gpu, rungs, notes = op_of(variant), why_no_gpu(), [], []
    shape = next(name for name in op.real_shapes if not why_not_at(variant, op.shape(name)))
    for each in with_progress(_ladder(variant, precision, op.shape(shape)), "ranking", progress):
        emulated = not why_not_on(each, checking_device("emulator"))
        counted = emulated and (each is not variant or checks[0].device == "emulator")
        try:
            rungs.append(_rung(each, precision, shape, counted, tuple(variant_headers(each).texts.items())))
        except LabError as error:
            if each is variant:
                raise
            notes.append(f"{each.name} is left out: {error}")
    if no_gpu:
        notes.append(f"Timing your kernel needs a GPU, and {no_gpu}")
    else:
        rungs.sort(key=lambda rung: rung.benchmark.microseconds if rung.benchmark else 0)
    return Ranking(variant=variant, checks=tuple(checks), rungs=tuple(rungs), notes=tuple(notes))


def _ladder(variant: Variant, precision: str, shape: dict[str, Any]) -> list[Variant]:
    """The shipped variants that can stand beside it here, with the user's after its parent."""
    device, ladder = checking_device("auto"), []
    for each in op_of(variant).variants:
        runs = precision in each.precisions and not why_not_on(each, device) and not why_not_at(each, shape)
        if each.name == variant.parent:
            ladder += [each, variant] if runs else [variant]
        elif runs and each.name != _SLOW_TO_COMPILE:
            ladder.append(each)
    return ladder


@lru_cache(maxsize=128)
def _rung(variant: Variant, precision: str, shape: str, counted: bool, headers: tuple[tuple[str, str], ...]) -> Rung:
    """The headers are an argument so that the cache forgets a kernel when one of them is edited."""
    try:
        timed = benchmark(variant, shape=shape, precision=precision)
    except LabError:
        if not why_no_gpu():
            raise
        timed = None  # no recording holds it
    if not counted:
        return Rung(variant=variant.name, benchmark=timed)
    counts = traffic(variant, "emulator", precision=precision)
    return Rung(
        variant=variant.name,
        sectors=(counts.global_load_sectors or 0) + (counts.global_store_sectors or 0),
        wavefronts=(counts.shared_load_wavefronts or 0) + (counts.shared_store_wavefronts or 0),
        bank_conflicts=counts.bank_conflicts,
        benchmark=timed,
    )


def _place(own: float, everyone: list[Any]) -> str:
    ties = everyone.count(own) - 1
    return f"number {sum(each < own for each in everyone) + 1} of {len(everyone)}" + (
        f", level with {ties} more" if ties else ""
    )
