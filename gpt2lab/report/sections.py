"""What a report says, in order. Each section turns a recording into parts that can be written in any format."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata

from gpt2lab.measure.comparison import Agreement
from gpt2lab.measure.recorded import evidence
from gpt2lab.measure.recorded.recorder import RecordReport
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording
from gpt2lab.ops.catalogue import OPS, variants
from gpt2lab.ops.variant import FLOAT16, PRECISIONS
from gpt2lab.report import tables
from gpt2lab.report.document import Commands, Heading, Marked, Paragraph, Part, Picture, Table, code
from gpt2lab.report.tables import Cells, number, settings_text, staleness
from gpt2lab.views import (
    ladder,
    plot_ablation,
    plot_decode_study,
    plot_interactions,
    roofline,
    sweep_map,
    sweep_prediction,
    timeline,
    waterfall,
)


def report(recording: Recording, measured: RecordReport | None, agreed: Agreement | None) -> list[Part]:
    """`measured` is the run that has just written the recording, if one has."""
    return [
        Heading(1, f"GPT-2 on {recording.gpu}"),
        *_origin(recording, measured),
        Heading(2, "Baseline against final"),
        *_if_recorded(_presets(recording), "the whole model's times", "ablation"),
        *_if_recorded(_steps(recording), "the steps between the presets", "ablation"),
        Heading(2, "The machine"),
        _machine(recording),
        *_if_recorded(_ceilings(recording), "the card's ceilings", "kernels"),
        Heading(2, "Where the time goes"),
        *_if_recorded(_timelines(recording), "the timelines", "kernels"),
        Heading(2, "Decode and its floor"),
        *_if_recorded(_decode(recording), "the study of decode", "kernels"),
        Heading(2, "Each optimization's effect"),
        *_if_recorded(_effects(recording), "the ablation", "ablation"),
        Heading(2, "Interactions"),
        *_if_recorded(_interactions(recording), "the ablation", "ablation"),
        Heading(2, "The kernels"),
        *_if_recorded(_ladders(recording), "the kernels' times", "kernels"),
        Heading(2, "Evidence"),
        *_if_recorded(_exhibits(recording), "the kernels' times", "kernels"),
        *(_sweeps(recording) or [Heading(2, "Sweeps"), _lacking("sweeps that ran", "sweeps")]),
        Heading(2, "Correctness"),
        *_kernel_checks(recording),
        *_sweep_failures(recording),
        *_model_agreement(agreed),
        *tables.perplexities(recording),
        Heading(2, "How to reproduce it"),
        *_reproduction(agreed),
    ]


def _if_recorded(section: Iterable[Part], what: str, part: str) -> list[Part]:
    try:
        return list(section)
    except NotRecordedError:
        return [_lacking(what, part)]


def _lacking(what: str, part: str) -> Paragraph:
    return Paragraph(Marked(f"The recording lacks {what}. On its GPU, run `gpt2lab record --part {part}`."))


def _origin(recording: Recording, measured: RecordReport | None) -> Iterator[Part]:
    yield Paragraph(
        f"The figures were measured for this report on {recording.date}, and recorded in {recording.path.name}."
        if measured
        else f"The figures come from the recording {recording.path.name}, last written on {recording.date}."
    )
    dated = [result for result in recording.results.values() if hasattr(result, "stale")]
    stale = sum(result.stale for result in dated)
    freshness = (
        f"{stale:,} of its {len(dated):,} results are stale: a kernel has changed since, and they are marked so."
        if stale
        else "None of its results is stale: each is of the kernels as they are now."
    )
    yield Paragraph(
        "Times are medians, in microseconds (us). Sectors, conflicts, hit rates and DRAM bytes were counted by Nsight "
        f"Compute. {freshness}"
    )
    if measured and (measured.failures or measured.skipped):
        yield Paragraph("These could not be measured. Where an earlier run had a result, the report shows that one.")
        rows = [{"Entry": entry, "Why": reason} for entry, reason in measured.failures.items()]
        yield Table("not measured", rows + [{"Entry": "skipped", "Why": reason} for reason in measured.skipped])


def _presets(recording: Recording) -> Iterator[Part]:
    result = recording.ablation
    before, after = result.baseline, result.fastest
    yield Paragraph(
        Marked(
            f"`fastest` runs prefill {number(after.prefill_speedup)} times as fast as `baseline`, and decode "
            f"{number(after.decode_speedup)} times. `baseline` is each op's naive kernel in float32, with no fusion "
            "and no KV cache. `fastest` takes the best of the lab's own kernels that the card can run."
        )
    )
    yield tables.workloads(result)
    rows = []
    for phase, tokens in ("prefill", result.tokens), ("decode", 1):
        slow, fast = (getattr(each, f"{phase}_microseconds") for each in (before, after))
        rows.append(
            {
                "Workload": phase,
                "Baseline us": number(slow),
                "Fastest us": number(fast),
                "Speedup": number(getattr(after, f"{phase}_speedup")),
                "Baseline tokens/s": number(slow and 1e6 * tokens / slow),
                "Fastest tokens/s": number(fast and 1e6 * tokens / fast),
                **staleness(result),
            }
        )
    yield Table("presets", rows)


def _steps(recording: Recording) -> Iterator[Part]:
    yield Paragraph("Each step between the two keeps those above it, so what it is worth depends on the order.")
    yield Picture("waterfall", waterfall(recording=recording))


def _machine(recording: Recording) -> Table:
    facts = {
        "GPU": recording.gpu,
        "Architecture": recording.architecture,
        "Driver, for": recording.driver,
        "NVRTC": recording.nvrtc,
        "Date": recording.date,
    }
    return Table("machine", [{"Property": name, "Value": value} for name, value in facts.items()])


def _ceilings(recording: Recording) -> Iterator[Part]:
    yield Paragraph("Kernels are judged against the measured ceilings. The others assume the card's highest clocks.")
    yield tables.ceilings(recording.ceilings)


def _timelines(recording: Recording) -> Iterator[Part]:
    if not recording.timelines:
        raise NotRecordedError
    for index, (name, result) in enumerate(sorted(recording.timelines.items()), 1):
        yield Paragraph(f"The timeline of {name}:")
        yield Picture(f"timeline {index}", timeline(result))


def _decode(recording: Recording) -> Iterator[Part]:
    study = recording.decode_study
    yield Paragraph(
        f"At batch 1 a token must read {study.least_bytes / 1e6:,.0f} MB, which sets its floor. The graph does so in "
        f"{study.launches} kernels, and the megakernel in one. The rest of the time goes to hand-offs between blocks."
    )
    for part in "decoders", "handoffs", "forms", "sampling":
        yield Picture(f"decode {part}", plot_decode_study(study, part))
    times: dict[str, Mapping[str, float | None]] = {
        "decoder": study.decoders,
        "hand-off": study.handoffs,
        "megakernel with": {form.name: form.microseconds for form in study.forms},
        "sampling": study.sampling,
    }
    rows = [
        {"Part": part, "Case": name, "us": number(time), **staleness(study)}
        for part, cases in times.items()
        for name, time in cases.items()
    ]
    yield Table("decode", rows)


def _effects(recording: Recording) -> Iterator[Part]:
    result = recording.ablation
    yield Paragraph(
        "What an optimization is worth depends on what else is slow, so each is measured twice. Added alone to the "
        "baseline, all but the few that touch its slowest kernel seem to do nothing. Taken from the final model, each "
        "shows what it is worth once the others are in place."
    )
    yield Picture("removed", plot_ablation(result))
    yield from tables.removed(result)
    yield from tables.alone(result)
    yield Paragraph(
        "A change can bring others along: a float16 kernel moves the whole model to float16, and a decode kernel "
        "needs the KV cache. The second column says what each row ran in."
    )


def _interactions(recording: Recording) -> Iterator[Part]:
    yield Picture("interactions", plot_interactions(recording.ablation))
    yield from tables.pairs(recording.ablation)
    yield Paragraph(
        "Two optimizations of different kernels have a synergy above 1, because each makes the other's share of the "
        "time larger. Two that remove the same cost have one below 1: only the first of them can save it."
    )


def _cells(recording: Recording) -> Cells:
    if not recording.benchmarks:
        raise NotRecordedError
    return Cells(recording)


def _ladders(recording: Recording) -> Iterator[Part]:
    cells = _cells(recording)
    yield Paragraph(f"Each op has a ladder of variants, and each rung adds one idea. {tables.READING}")
    timed = {op.name: cells.benchmarks(evidence.rungs(op)) for op in OPS.values()}
    fastest = []
    for op in OPS.values():
        own = [each for each in timed[op.name] if each.teraflops and op.variant(each.variant).source]
        fastest += [min(own, key=lambda each: each.microseconds)] if own else []
    if fastest:
        yield Paragraph("The fastest variant of each op, under the card's measured ceilings:")
        yield Picture("roofline", roofline(fastest, recording=recording))
    for op in OPS.values():
        yield Heading(3, op.name)
        yield Paragraph(Marked(op.summary))
        yield Table(f"{op.name} ideas", [{"Variant": code(each.name), "Idea": each.idea} for each in op.variants])
        if len(timed[op.name]) > 2:  # two variants need no plot
            yield Picture(f"{op.name} ladder", ladder(op.name, recording=recording))
        yield from tables.ladder(op, cells)


def _exhibits(recording: Recording) -> Iterator[Part]:
    cells = _cells(recording)
    yield Paragraph("Each table changes one thing, and puts the time beside the counts that should explain it.")
    for exhibit in evidence.exhibits():
        yield from tables.evidence(exhibit, cells)


def _sweeps(recording: Recording) -> list[Part]:
    ranked: list[Part] = list(tables.sweeps(recording))
    if not ranked:
        return []
    largest = max(recording.sweeps, key=lambda sweep: len(sweep.rows))
    pictures = [Picture("sweep", sweep_map(largest)), Picture("prediction", sweep_prediction(largest))]
    return [*ranked, Heading(3, "The largest sweep"), *pictures]


def _kernel_checks(recording: Recording) -> Iterator[Part]:
    """A recording holds no verdicts, because a kernel is timed only after it has passed its check."""
    yield Heading(3, "Each kernel against its reference")
    yield Paragraph(
        "A kernel is timed only after it has passed its check on that GPU, at that shape, with those settings. The "
        "check compares it with a float64 reference, bounds the relative L2 error and every single element, and fails "
        "on NaN and on writes outside the output. So each recorded time is a passed check, and this table counts them. "
        "A stale pass is of an earlier version of the kernel."
    )
    rows = []
    for variant in variants():
        timed = [each for each in recording.benchmarks if (each.op, each.variant) == (variant.op, variant.name)]
        precisions = [precision for precision in PRECISIONS if any(each.precision == precision for each in timed)]
        bounds = [f"{(FLOAT16 if variant.tf32 else PRECISIONS[name]).tolerance:.0e} in {name}" for name in precisions]
        rows.append(
            {
                "Kernel": code(f"{variant.op}/{variant.name}"),
                "Verdict": "passed" if timed else "not recorded",
                "Cases": str(len(timed)),
                "Relative error at most": "; ".join(bounds),
                **staleness(*timed),
            }
        )
    yield Table("checks", rows)


def _sweep_failures(recording: Recording) -> Iterator[Part]:
    rows = [
        {
            "Kernel": code(f"{sweep.op}/{sweep.variant}"),
            "Settings": settings_text(row.settings),
            "Why": row.failure,
            **staleness(sweep),
        }
        for sweep in recording.sweeps
        for row in sweep.rows
        if row.failure is not None
    ]
    if rows:
        yield Heading(3, "Settings that failed in a sweep")
        yield Table("sweep failures", rows)


def _model_agreement(agreed: Agreement | None) -> Iterator[Part]:
    yield Heading(3, Marked("`fastest` against `baseline` on real weights"))
    if agreed is None:
        yield Paragraph(Marked("Not compared in this report. On a GPU, `--model gpt2` adds it."))
        return
    result = agreed.comparison
    yield Paragraph(
        f"Computed for this report with {agreed.model} on {result.gpu or agreed.device}, over {result.scored}. The "
        f"mean KL divergence of the next token's distribution is {result.mean_kl:.1e} nats, and the likeliest token is "
        f"the same at {result.top1_agreement:.1%} of positions."
    )
    same = len(set(agreed.texts.values())) == 1
    yield Paragraph(
        "The greedy continuations are the same."
        if same
        else "The greedy continuations differ. Rounding can decide a near tie either way, and all that follows changes."
    )
    rows = [
        {"Preset": code(name), "Prompt": agreed.prompt, "Continuation": text} for name, text in agreed.texts.items()
    ]
    yield Table("continuations", rows)


def _reproduction(agreed: Agreement | None) -> Iterator[Part]:
    try:
        release = f"gpt2lab {metadata.version('gpt2lab')}"
    except metadata.PackageNotFoundError:
        release = "a checkout of gpt2lab"
    options = ["--model", agreed.model, f"--prompt={agreed.prompt}"] if agreed else []
    yield Paragraph(
        f"This report was written by {release}. On a machine with the same GPU, these check every kernel, measure "
        "everything again, and write the report. Nsight Compute must be allowed to read the counters."
    )
    lines = ["gpt2lab doctor", "gpt2lab check", "gpt2lab record mine.json"]
    lines.append(shlex.join(["gpt2lab", "report", "mine.html", "--recording", "mine.json", *options]))
    yield Commands("\n".join(lines))
    yield Paragraph(
        Marked(
            "Kernels are timed on random data, and the model with random weights. `gpt2lab record --text FILE` adds "
            "perplexities. `gpt2lab bench matmul=tiled` times one kernel, and `gpt2lab bench --peers` the whole model "
            "beside PyTorch. Clocks and power limits differ between cards of one model, so compare ratios before times."
        )
    )
