"""What the instruments return for one kernel. These are plain data, and are the same live and recorded."""

import re
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpt2lab.emulator.analysis.traffic import LineCounts
from gpt2lab.ops.catalogue import op_named

Grid = Mapping[str, Sequence[int]]  # the values to try for each parameter of a sweep
_BAR, _NOTEBOOK_WIDTH = 40, 105  # characters


class Printed:
    """A notebook shows it as `print` does, but with long lines broken between words. JupyterLab breaks anywhere."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": "\n".join(map(_wrapped, str(self).split("\n")))}


def _wrapped(line: str) -> str:
    indent = re.sub(r"\S.*", "  ", line)
    return textwrap.fill(line, _NOTEBOOK_WIDTH, subsequent_indent=indent, break_on_hyphens=False)


@dataclass(frozen=True, kw_only=True)
class Benchmark(Printed):
    """The time of one use of a variant, with all its launches."""

    op: str
    variant: str
    settings: dict[str, int] = field(default_factory=dict)
    shape: dict[str, Any]
    precision: str
    l2: str  # "warm": the same arrays each time. "cold": arrays that have left the L2 cache
    alignment: int | None = None
    microseconds: float  # the median
    spread: float  # the interquartile range, in microseconds
    gigabytes_per_second: float  # of the fewest bytes that the op can move
    teraflops: float
    scratch_bytes: int = 0  # memory that the variant needs beyond the op's own arrays
    gpu: str
    origin: str = "live"
    stale: bool = False

    def __str__(self) -> str:
        return (
            f"{self.op}/{self.variant} in {self.precision}: {self.microseconds:,.1f} us (spread {self.spread:.1f}), "
            f"{self.gigabytes_per_second:,.0f} GB/s, {self.teraflops:,.1f} TFLOP/s; L2 {self.l2}; "
            f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )


class SassLine(NamedTuple):
    """An instruction of the machine code, as Nsight Compute saw it run."""

    offset: int  # in bytes, from the kernel's start
    text: str
    executed: int  # by how many warps, each counted as often as it came by
    samples: int  # how often the profiler found a warp about to issue it


@dataclass(frozen=True, kw_only=True)
class Traffic(Printed):
    """The memory traffic of one use of a variant, over all its launches. None is what the origin cannot tell."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    alignment: int | None = None
    origin: str  # "counted" by Nsight Compute, "emulated", "estimated", or "modelled", which gives least_bytes alone
    gpu: str | None = None
    stale: bool = False
    least_bytes: int  # each input read and each output written once
    launches: int | None = None
    global_load_sectors: int | None = None
    global_store_sectors: int | None = None
    shared_load_wavefronts: int | None = None
    shared_store_wavefronts: int | None = None
    bank_conflicts: int | None = None
    global_atomic_sectors: int | None = None  # each is read and written, in L2
    atomics: int | None = None  # one for each thread's, in global or shared memory; if emulated or estimated
    bulk_load_bytes: int | None = None  # that Hopper's copy engine reads from global memory; if emulated or estimated
    bulk_store_bytes: int | None = None
    lines: tuple[LineCounts, ...] | None = None  # the counts above for each source line, if emulated or estimated
    dram_read_bytes: int | None = None  # each launch starts with empty caches
    dram_write_bytes: int | None = None  # without what is still in L2 when a launch ends
    l2_hit_rate: float | None = None  # from 0 to 1, like the next two
    occupancy: float | None = None  # achieved
    stalls: dict[str, float] | None = None  # the share of its cycles that a warp waits, by reason
    l1_hit_rate: float | None = None
    speed_of_light: dict[str, float] | None = None  # the share of its peak rate: compute, memory, l1, l2 and dram
    eligible_warps: float | None = None  # of one scheduler, in an average cycle: those that are ready to issue
    issued_warps: float | None = None  # and those that do, which is at most 1
    ipc: float | None = None  # warp instructions a cycle, on one multiprocessor
    hot_loop: tuple[SassLine, ...] | None = None  # of the longest launch; a library's kernel has none

    def __str__(self) -> str:
        figures = [
            (self.global_load_sectors, "{:,} sectors loaded"),
            (self.global_store_sectors, "{:,} stored"),
            (self.global_atomic_sectors or None, "{:,} updated by atomics"),
            (self.bulk_load_bytes or None, "{:,} bytes loaded by the copy engine"),
            (self.bulk_store_bytes or None, "{:,} bytes stored by it"),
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


@dataclass(frozen=True, kw_only=True)
class LineShare:
    """A source line's part in a limit."""

    file: str
    line: int
    text: str
    share: float  # from 0 to 1


@dataclass(frozen=True, kw_only=True)
class Estimate(Printed):
    """The time that one use of a variant would take on a card. Set it beside other estimates, not measured times."""

    op: str
    variant: str
    settings: dict[str, int]
    shape: dict[str, Any]
    precision: str
    l2: str
    alignment: int | None
    microseconds: float
    limits: dict[str, float]  # the microseconds that each resource alone would take, the longest first
    explanation: str  # the bottleneck, in a sentence
    lines: tuple[LineShare, ...]  # that feed the bottleneck, the largest first
    traffic: Traffic
    gpu: str
    error: str  # how far such estimates are known to be off
    origin: str = "estimated"

    @property
    def bottleneck(self) -> str:
        return next(iter(self.limits))

    def __str__(self) -> str:
        shape, longest = op_named(self.op).describe(self.shape), self.limits[self.bottleneck]
        bars = [
            f"  {name:<22}{time:>12,.1f} us  {'#' * round(_BAR * time / longest)}"
            for name, time in self.limits.items()
            if _BAR * time >= longest / 2
        ]
        lines = [f"  {each.share:>4.0%}  {each.file}:{each.line}: {each.text}" for each in self.lines]
        title = f"{self.op}/{self.variant} in {self.precision} at {shape}: {self.microseconds:,.1f} us"
        return "\n".join([f"{title}; {self.origin}, {self.gpu}", *bars, self.explanation, *lines, self.error])


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What the compiler made of a variant's main launch, which is the one with the most threads."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: int
    occupancy: float
    waves: float
    loads: dict[str, int]  # load instructions in the PTX, by the memory that they read


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """One configuration. If it failed it has a reason and no time; if it did not compile, nothing else either.

    In an estimated sweep, no row has `microseconds`.
    """

    settings: dict[str, int]
    microseconds: float | None = None
    spread: float | None = None
    predicted_microseconds: float | None = None  # before it was timed
    registers: int | None = None  # a thread
    spill_bytes: int | None = None
    shared_bytes: int | None = None  # a block
    instructions: int | None = None  # in the machine code
    occupancy: float | None = None  # the most that the resources allow, from 0 to 1
    waves: float | None = None  # how many times the grid fills the GPU
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Sweep(Printed):
    """A variant's time at each combination of its parameters' values."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    rows: tuple[SweepRow, ...]
    gpu: str
    origin: str = "live"
    stale: bool = False
    prediction_origin: str = "estimated"  # or "modelled", by a formula, in a recording of version 1

    def time_of(self, row: SweepRow) -> float | None:
        """What the rows are ranked by: the measured time, or in an estimated sweep the estimate."""
        return row.predicted_microseconds if self.origin == "estimated" else row.microseconds

    @property
    def best(self) -> SweepRow | None:
        """The fastest configuration; None if every one failed."""
        return min(filter(self.time_of, self.rows), key=lambda row: self.time_of(row) or 0, default=None)

    @property
    def rank_correlation(self) -> float | None:
        """Spearman's, of prediction and result: 1 if they are in the same order. None if it cannot be told."""
        pairs = [(row.predicted_microseconds, row.microseconds) for row in self.rows]
        timed = [(predicted, measured) for predicted, measured in pairs if predicted and measured]
        try:
            return statistics.correlation(_ranks([pair[0] for pair in timed]), _ranks([pair[1] for pair in timed]))
        except statistics.StatisticsError:
            return None

    def __str__(self) -> str:
        from tabulate import tabulate

        varied = [name for name in self.rows[0].settings if len({row.settings[name] for row in self.rows}) > 1]
        varied = varied or list(self.rows[0].settings)
        is_timed = self.origin != "estimated"
        table = [
            [
                *(row.settings[name] for name in varied),
                *[row.microseconds] * is_timed,
                *(row.predicted_microseconds, row.registers, row.spill_bytes, row.instructions),
                *(row.occupancy, row.waves),
            ]
            for row in sorted(self.rows, key=lambda row: self.time_of(row) or 0)
            if row.failure is None
        ]
        times = [*["us"] * is_timed, f"{self.prediction_origin} us"]
        headers = [*varied, *times, "registers", "spill bytes", "instructions", "occupancy", "waves"]
        title = (
            f"{self.op}/{self.variant} at {op_named(self.op).describe(self.shape)} in {self.precision}; "
            f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )
        failures = [
            " ".join([*(f"{name}={row.settings[name]}" for name in varied), "failed:", *row.failure.split()])
            for row in self.rows
            if row.failure is not None
        ]
        return "\n".join([title, tabulate(table, headers, floatfmt=".2f"), *failures])


@dataclass(frozen=True, kw_only=True)
class Ceilings(Printed):
    """A card's limits: as measured, and in theory at its highest clocks. TFLOP/s are by precision."""

    gpu: str
    gigabytes_per_second: float  # of a large copy, reads and writes together
    teraflops: dict[str, float]  # of a large matmul in cuBLAS
    theoretical_gigabytes_per_second: float
    theoretical_teraflops: dict[str, float]  # empty for an architecture whose rates are not known here
    origin: str = "live"

    def __str__(self) -> str:
        parts = [f"{self.gigabytes_per_second:,.0f} GB/s (in theory {self.theoretical_gigabytes_per_second:,.0f})"]
        for precision, rate in self.teraflops.items():
            peak = self.theoretical_teraflops.get(precision)
            parts.append(f"{precision} {rate:,.1f} TFLOP/s" + (f" (in theory {peak:,.1f})" if peak else ""))
        return f"{', '.join(parts)}; {self.origin}, {self.gpu}"


@dataclass(frozen=True, kw_only=True)
class Roofline(Printed):
    """A kernel's place under the measured ceilings."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    intensity: float  # FLOPs for each of the fewest bytes that the op can move
    teraflops: float
    attainable_teraflops: float  # the roof at that intensity
    share: float  # of the roof. Arrays that stay in L2 can take it above 1
    bound: str  # which part of the roof that is: "memory" or "compute"
    gpu: str
    origin: str  # the benchmark's
    stale: bool = False

    def __str__(self) -> str:
        return (
            f"{self.op}/{self.variant} in {self.precision}: {self.intensity:,.1f} FLOP/byte, {self.share:.0%} of the "
            f"{self.bound} roof; {self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )


def _ranks(values: list[float]) -> list[float]:
    """Equal values share a rank."""
    return [sum((other < value) + (other == value) / 2 for other in values) for value in values]
