"""A recording's tables, which the report and docs/kernels.md share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpt2lab.measure.kernel.case import Case, case_for, changed_settings
from gpt2lab.measure.model_results import Ablation, Effect
from gpt2lab.measure.recorded.evidence import Exhibit, rungs
from gpt2lab.measure.recorded.evidence import ladder as ladder_benchmarks
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.results import Benchmark, Ceilings, Sweep
from gpt2lab.ops.catalogue import OPS, variants
from gpt2lab.ops.op import Op
from gpt2lab.report.document import Block, Heading, Marked, Paragraph, Row, Table, code

READING = (
    "GB/s and shares of the copy rate count the fewest bytes that the op can move, so arrays that stay in L2 can pass "
    "100%. Sectors leave out what Hopper's copy engine moves. A dash is a figure that is not recorded."
)
_NOT_RECORDED = Paragraph(Marked("The recording has no time of these. On its GPU, `gpt2lab record` takes them."))


def number(value: float | None) -> str:
    """Format with at least three significant digits."""
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def settings_text(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def staleness(*results: Any) -> Row:
    """The "Stale" cell of a row. A table with nothing stale in it leaves the column out."""
    return {"Stale": "stale" if any(getattr(result, "stale", False) for result in results) else ""}


class Cells:
    """Reads a table's cells from a recording, by column name. A figure that was not recorded is a dash."""

    def __init__(self, recording: Recording) -> None:
        self._find, card = recording.find, recording.ceilings
        theory = card.theoretical_gigabytes_per_second
        # For each column: the kind of result, how to read the figure from it, and how to format the figure.
        self._columns: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any], str]]] = {
            "us": ("benchmark", lambda it: it.microseconds, number),
            "GB/s": ("benchmark", lambda it: it.gigabytes_per_second, number),
            "TFLOP/s": ("benchmark", lambda it: it.teraflops, number),
            "% of copy": ("benchmark", lambda it: it.gigabytes_per_second / card.gigabytes_per_second, percent),
            "% of theory": ("benchmark", lambda it: it.gigabytes_per_second / theory, percent),
            "% of cuBLAS": ("benchmark", self._share_of_cublas, percent),
            "scratch MB": ("benchmark", lambda it: it.scratch_bytes / 1e6, number),
            "us for 1,000 tokens": ("benchmark", lambda it: 1e3 * it.microseconds / it.shape["T"], number),
            "launches": ("traffic", lambda it: it.launches, number),
            "load sectors": ("traffic", lambda it: it.global_load_sectors, number),
            "store sectors": ("traffic", lambda it: it.global_store_sectors, number),
            "shared load wavefronts": ("traffic", lambda it: it.shared_load_wavefronts, number),
            "bank conflicts": ("traffic", lambda it: it.bank_conflicts, number),
            "DRAM MB read": ("traffic", lambda it: it.dram_read_bytes and it.dram_read_bytes / 1e6, number),
            "DRAM MB written": ("traffic", lambda it: it.dram_write_bytes and it.dram_write_bytes / 1e6, number),
            "L2 hit rate": ("traffic", lambda it: it.l2_hit_rate, percent),
            "achieved occupancy": ("traffic", lambda it: it.occupancy, percent),
            "waits for memory": ("traffic", lambda it: (it.stalls or {}).get("long_scoreboard"), percent),
            "waits at barriers": ("traffic", lambda it: (it.stalls or {}).get("barrier"), percent),
            "registers": ("footprint", lambda it: it.registers, number),
            "shared bytes": ("footprint", lambda it: it.shared_bytes, number),
            "instructions": ("footprint", lambda it: it.instructions, number),
            "occupancy": ("footprint", lambda it: it.occupancy, percent),
            "waves": ("footprint", lambda it: it.waves, number),
            "loads in the PTX": ("footprint", lambda it: it.loads, _counts_text),
        }

    def row(self, columns: Sequence[str], *cases: Case) -> Row:
        """The cells of one case, or of the sum of several."""
        results = {kind: [self._find(kind, it) for it in cases] for kind in ("benchmark", "traffic", "footprint")}
        row = {}
        for column in columns:
            kind, read, show = self._columns[column]
            values = [None if result is None else read(result) for result in results[kind]]
            row[column] = "-" if None in values else show(sum(values) if len(values) > 1 else values[0])
        return row | staleness(*(result for found in results.values() for result in found))

    def benchmarks(self, cases: Sequence[Case]) -> list[Benchmark]:
        """The times of those cases that are recorded."""
        return [result for case in cases if (result := self._find("benchmark", case))]

    def _share_of_cublas(self, mine: Benchmark) -> float | None:
        cublas = self._find("benchmark", case_for(OPS["matmul"].variant("cublas"), mine.shape, mine.precision))
        return cublas.microseconds / mine.microseconds if cublas and mine.microseconds else None


def _counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def ceilings(card: Ceilings) -> Table:
    rates: dict[str, tuple[float, float | None]] = {}
    rates["Copy, GB/s"] = card.gigabytes_per_second, card.theoretical_gigabytes_per_second
    for precision, rate in card.teraflops.items():
        rates[f"cuBLAS in {precision}, TFLOP/s"] = rate, card.theoretical_teraflops.get(precision)
    rows = [{"Ceiling": name, "Measured": number(a), "In theory": number(b)} for name, (a, b) in rates.items()]
    return Table("ceilings", rows)


def ladder(op: Op, cells: Cells) -> Iterator[Block]:
    speed = {"matmul": "% of cuBLAS", "attention": "TFLOP/s"}.get(op.name, "% of copy")
    columns = "us", speed, "load sectors", "store sectors", "bank conflicts"
    cases = rungs(op)
    if op.name == "matmul":
        cases.insert(-1, case_for(op.variant("cublas"), None, "float32"))
    if not cells.benchmarks(cases):
        yield _NOT_RECORDED
        return
    yield Paragraph(f"At {op.describe(cases[0].shape)}, with a {cases[0].l2} L2:")
    rows = [{"Variant": code(it.variant.name), "Precision": it.precision, **cells.row(columns, it)} for it in cases]
    yield Table(f"{op.name} ladder", rows)

    if len(op.real_shapes) > 1:
        timed = {(it.variant.name, op.describe(it.shape)): it for it in reversed(ladder_benchmarks(op))}
        rows = []
        for variant in op.variants:
            rows.append({"Variant": code(variant.name)})
            for name in op.real_shapes:
                case = timed.get((variant.name, op.describe(op.shape(name))))
                time, share, stale = cells.row(("us", speed), case).values() if case else ("-", "-", "")
                if case and op.name == "matmul" and case.precision != "float16" and share != "-":
                    share += " of float32's"
                rows[-1][name] = (time if share == "-" else f"{time} ({share})") + (", stale" if stale else "")
        yield Paragraph(f"At each named shape, in float16 where the variant has it, as us ({speed}):")
        yield Table(f"{op.name} shapes", rows)


def evidence(exhibit: Exhibit, cells: Cells) -> Iterator[Block]:
    """The sizes and the precision that all rows share are given once, above the table."""
    groups = [*((case,) for case in exhibit.cases), *exhibit.sums]
    shapes = [OPS[group[0].variant.op].describe(group[0].shape).split() for group in groups]
    common = [size for size in shapes[0] if all(size in shape for shape in shapes)]
    precisions = {group[0].precision for group in groups}
    rows = []
    for group, shape in zip(groups, shapes, strict=True):
        names = [f"`{it.variant.op}/{it.variant.name}` {_varied(it, exhibit)}".strip() for it in group]
        rows.append(
            {
                "Kernel": Marked(" + ".join(names)),
                "Shape": " ".join(size for size in shape if size not in common),
                "Precision": group[0].precision if len(precisions) > 1 else "",
                "Alignment": number(group[0].alignment),
                **cells.row(("us", *exhibit.speed, *exhibit.counters, *exhibit.code), *group),
            }
        )
    yield Heading(3, Marked(exhibit.title))
    if not cells.benchmarks([case for group in groups for case in group]):
        yield _NOT_RECORDED
        return
    if shared := [*([" ".join(common)] if common else []), *(precisions if len(precisions) == 1 else [])]:
        yield Paragraph(f"All rows: {', '.join(shared)}.")
    yield Table(exhibit.title, rows)


def _varied(case: Case, exhibit: Exhibit) -> str:
    """The case's values of the parameters that the exhibit changes."""
    names = {name for each in exhibit.cases for name in changed_settings(each.variant)}
    own = [each for each in exhibit.cases if each.variant.name == case.variant.name]
    shown = names if len(own) > 1 else changed_settings(case.variant)
    return settings_text({name: value for name, value in case.variant.settings.items() if name in shown})


def perplexities(recording: Recording) -> Iterator[Block]:
    scored = sorted(recording.perplexities, key=lambda it: (it.model, it.text, -(it.window or 1e9), it.sinks))
    if scored:
        yield Heading(3, "Perplexity, by window and sinks")
        yield Table(
            "perplexity",
            [
                {
                    "Model and text": f"{it.model}, the first {it.tokens:,} tokens of {it.text}",
                    "Computed on": f"{it.device}, {it.precision}",
                    "Window": "none" if it.window is None else str(it.window),
                    "Sinks": str(it.sinks),
                    "Perplexity": f"{it.perplexity:,.2f}",
                }
                for it in scored
            ],
        )


def _swept(sweep: Sweep) -> list[str]:
    return [name for name in sweep.rows[0].settings if len({row.settings[name] for row in sweep.rows}) > 1]


def sweeps(recording: Recording) -> Iterator[Block]:
    rows, unrolled = [], []
    for sweep in recording.sweeps:
        timed = [row for row in sweep.rows if row.failure is None]
        if (best := sweep.best) is None:
            continue
        kernel = f"{sweep.op}/{sweep.variant}"
        defaults = next((each.settings for each in variants() if f"{each.op}/{each.name}" == kernel), {})
        picked = min(timed, key=lambda row: row.predicted_microseconds or math.inf)
        rows.append(
            {
                "Kernel": code(kernel),
                "Precision": sweep.precision,
                "Tried": str(len(sweep.rows)),
                "Failed": str(len(sweep.rows) - len(timed)),
                "Winner": settings_text({name: best.settings[name] for name in _swept(sweep)}),
                "Winner us": number(best.microseconds),
                "Its predicted us": number(best.predicted_microseconds),
                "Default us": number(next((row.microseconds for row in timed if row.settings == defaults), None)),
                "Slowest us": number(max(row.microseconds or 0 for row in timed)),
                "The predicted winner, us": number(picked.microseconds),
                "Rank correlation": number(sweep.rank_correlation),
                **staleness(sweep),
            }
        )
        if "UNROLL" in _swept(sweep):
            unrolled += [
                {
                    "Kernel": code(kernel),
                    "UNROLL": str(row.settings["UNROLL"]),
                    "Instructions": number(row.instructions),
                    "Registers": number(row.registers),
                    "Spill bytes": number(row.spill_bytes),
                    "us": number(row.microseconds),
                    **staleness(sweep),
                }
                for row in timed
                if row.settings | {"UNROLL": 0} == defaults | {"UNROLL": 0}
            ]
    if rows:
        yield Heading(2, "Sweeps")
        yield Paragraph(
            f"The predictions are {' or '.join(sorted({each.prediction_origin for each in recording.sweeps}))}. A rank "
            "correlation of 1 means that they order every configuration rightly."
        )
        yield Table("sweeps", rows)
    if unrolled:
        yield Heading(3, "Unrolling")
        yield Table("unrolling", unrolled)


def _effect_row(name: str, effect: Effect) -> Row:
    return {
        "Change": name,
        "Runs in": f"{effect.precision}, {effect.decoder}"
        if effect.failure is None
        else effect.failure.partition("\n")[0],
        "Prefill us": number(effect.prefill_microseconds),
        "Prefill speedup": number(effect.prefill_speedup),
        "Decode us": number(effect.decode_microseconds),
        "Decode speedup": number(effect.decode_speedup),
    }


def workloads(result: Ablation) -> Paragraph:
    return Paragraph(
        f"GPT-2 124M. Prefill is 1 x {result.tokens} tokens, and decode is a token at batch 1 after as many. "
        "A speedup is the time without an optimization over the time with it."
    )


def alone(result: Ablation) -> Iterator[Block]:
    changes = [(code(settings_text(effect.changes)), effect) for effect in result.alone]
    named = [("none", result.baseline), *changes, (Marked("all: `fastest`"), result.fastest)]
    yield Heading(3, Marked("Each optimization alone on `baseline`"))
    yield Table("alone", [_effect_row(*each) | staleness(result) for each in named])


def removed(result: Ablation) -> Iterator[Block]:
    rows = [
        _effect_row(code(settings_text(effect.changes)), effect)
        | {"Decode is against": effect.decode_against or ""}
        | staleness(result)
        for effect in result.removed
    ]
    yield Heading(3, Marked("Each optimization removed from `fastest`"))
    if any(effect.decode_against for effect in result.removed):
        yield Paragraph(
            Marked(
                "The megakernel runs no other kernel, so most changes bring the graph back. Their decode is set "
                "against `fastest` with `decoder=graph`, so that each shows its own cost alone."
            )
        )
    yield Table("removed", rows)


def pairs(result: Ablation) -> Iterator[Block]:
    yield Paragraph("A synergy is the pair's speedup over the product of each one's: above 1 they help each other.")
    rows = [
        {
            "Pair": code(settings_text(pair.first), settings_text(pair.second), between=" and "),
            "On baseline with": code(settings_text(pair.base)) if pair.base else "",
            "Prefill speedup": number(pair.prefill_speedup),
            "Prefill synergy": number(pair.prefill_synergy),
            "Decode speedup": number(pair.decode_speedup),
            "Decode synergy": number(pair.decode_synergy),
            "Failure": (pair.failure or "").partition("\n")[0],
            **staleness(result),
        }
        for pair in result.pairs
    ]
    yield Table("pairs", rows)
