"""What does a kernel ask of the memory system?"""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab.emulator._counts import Counts, LineCounts, Totals
from gpt2lab.measure._case import Case, case_for, teaching_case
from gpt2lab.measure._counters import figures_from, metrics_for
from gpt2lab.measure._nsight import NoCountersError, NsightError, read_counters
from gpt2lab.measure._problem import ShapeLike
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._catalogue import op_of
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._devices import gpu, open_device, why_no_gpu
from gpt2lab.runtime._emulated import Emulator
from gpt2lab.runtime._program import Program

# Beyond either of these, only device="emulator" emulates.
_MOST_EMULATED_FLOPS = 1 << 28
_MOST_EMULATED_BYTES = 1 << 25


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The memory traffic of one use of a variant, over all its launches. None is what the origin cannot tell."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    alignment: int | None = None
    origin: str  # "counted" by Nsight Compute, "emulated", or "modelled", which gives least_bytes alone
    gpu: str | None = None
    stale: bool = False
    least_bytes: int  # each input read and each output written once
    launches: int | None = None
    global_load_sectors: int | None = None
    global_store_sectors: int | None = None
    shared_load_wavefronts: int | None = None
    shared_store_wavefronts: int | None = None
    bank_conflicts: int | None = None
    lines: tuple[LineCounts, ...] | None = None  # the five counts above for each source line, if emulated
    dram_read_bytes: int | None = None  # each launch starts with empty caches
    dram_write_bytes: int | None = None  # without what is still in L2 when a launch ends
    l2_hit_rate: float | None = None  # from 0 to 1, like the next two
    occupancy: float | None = None  # achieved
    stalls: dict[str, float] | None = None  # the share of its cycles that a warp waits, by reason

    def __str__(self) -> str:
        figures = [
            (self.global_load_sectors, "{:,} sectors loaded"),
            (self.global_store_sectors, "{:,} stored"),
            (self.shared_load_wavefronts, "{:,} shared wavefronts loaded"),
            (self.shared_store_wavefronts, "{:,} stored"),
            (self.bank_conflicts, "{:,} bank conflicts"),
            (self.dram_read_bytes, "{:,} bytes read from DRAM"),
            (self.dram_write_bytes, "{:,} written"),
            (self.l2_hit_rate, "L2 hit rate {:.0%}"),
            (self.occupancy, "occupancy {:.0%}"),
            (self.least_bytes, "at least {:,} bytes needed"),
        ]
        known = ", ".join(text.format(value) for value, text in figures if value is not None)
        origin = ", ".join(filter(None, [self.origin, "stale" if self.stale else None, self.gpu]))
        return f"{self.op}/{self.variant} in {self.precision}: {known}; {origin}"


def traffic(
    variant: Variant,
    device: str = "auto",
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    alignment: int | None = None,
) -> Traffic:
    """Count a kernel's sectors, wavefronts and bank conflicts, and on a GPU its DRAM bytes, cache hits and stalls.

    On a GPU, Nsight Compute counts, by default at the op's first real shape. With no GPU or no counters the emulator
    does, by default at the teaching shape; what it cannot run is modelled. `origin` says which it was.
    `alignment` starts every array at an odd multiple of that many bytes.
    """
    op = op_of(variant)
    if device not in ("auto", "emulator") and (reason := why_not_on(variant, open_device(device))):
        raise LabError(reason)
    if device == "emulator":
        return emulated_traffic(teaching_case(variant, shape, precision, alignment))

    obstacles = []
    if not why_no_gpu():
        case = case_for(variant, shape, precision, alignment)
        try:
            if not (reason := why_not_on(variant, gpu())):
                return traffic_many([case])[0]
        except NsightError as error:
            if device == "cuda" and not isinstance(error, NoCountersError):
                raise
            reason = str(error)
        obstacles.append(reason.rstrip("."))

    case = teaching_case(variant, shape, precision, alignment)
    if why_not_on(variant, Emulator()):
        obstacles.append(f"{variant.op}/{variant.name} cannot be emulated")
        result = _traffic(case, "modelled")
    elif op.flops(case.shape) > _MOST_EMULATED_FLOPS or case.least_bytes > _MOST_EMULATED_BYTES:
        obstacles.append(f"{case} is too large to emulate")
        result = _traffic(case, "modelled")
    else:
        result = emulated_traffic(case)
    if obstacles:
        warnings.warn(f"{', and '.join(obstacles)}, so the traffic is {result.origin}.", stacklevel=2)
    return result


def traffic_many(cases: Sequence[Case]) -> list[Traffic]:
    """Count many cases in one process of the profiler. Raises NoCountersError where there are none to be had."""
    device = gpu()
    for case in cases:
        if reason := why_not_on(case.variant, device):
            raise LabError(reason)
    counted = read_counters(cases, metrics_for(device.capability)) if cases else []
    return [
        _traffic(case, "counted", gpu=device.description, **figures_from(launches, device.capability))
        for case, launches in zip(cases, counted, strict=True)
    ]


def emulated_traffic(case: Case, multiprocessors: int = Emulator.multiprocessors) -> Traffic:
    """Some variants size their grid by the number of multiprocessors: give a GPU's to get its launches."""
    case.refuse_if_too_large_to_emulate()
    device = Emulator(count=True)
    device.multiprocessors = multiprocessors
    program = Program(device, case.alignment)
    case.problem.add_to(program, case.variant)
    program.run()
    launches = sum(step.launch is not None for step in program.steps)
    return _traffic(case, "emulated", launches=launches, lines=device.counts.lines, **_totals(device.counts))


def _totals(counts: Counts) -> dict[str, int]:
    return {field.name: getattr(counts, field.name) for field in dataclasses.fields(Totals)}


def _traffic(case: Case, origin: str, **figures: Any) -> Traffic:
    return Traffic(**case.identity, alignment=case.alignment, origin=origin, least_bytes=case.least_bytes, **figures)
