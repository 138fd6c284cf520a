"""What a report says, in order. Each section turns a recording into parts, which any format can spell."""

import shlex
from collections.abc import Iterable, Iterator
from importlib import metadata

from gpt2lab.measure import _evidence, _tables
from gpt2lab.measure._agreement import Agreement
from gpt2lab.measure._cells import Cells
from gpt2lab.measure._document import Commands, Heading, Marked, Paragraph, Table, code
from gpt2lab.measure._record import RecordReport
from gpt2lab.measure._recording import NotRecordedError, Recording
from gpt2lab.ops._catalogue import OPS
from gpt2lab.views._ladder import ladder
from gpt2lab.views._report import _model
from gpt2lab.views._report._correctness import kernel_checks, model_agreement, sweep_failures
from gpt2lab.views._report._page import Part, Picture
from gpt2lab.views._roofline import roofline
from gpt2lab.views._sweep_plots import sweep_map, sweep_prediction


def report(recording: Recording, measured: RecordReport | None, agreed: Agreement | None) -> list[Part]:
    """`measured` is the run that has just written the recording, if one has."""
    return [
        Heading(1, f"GPT-2 on {recording.gpu}"),
        *_origin(recording, measured),
        Heading(2, "Baseline against final"),
        *_if_recorded(_model.presets(recording), "the whole model's times", "ablation"),
        *_if_recorded(_model.steps(recording), "the steps between the presets", "ablation"),
        Heading(2, "The machine"),
        _machine(recording),
        *_if_recorded(_ceilings(recording), "the card's ceilings", "kernels"),
        Heading(2, "Where the time goes"),
        *_if_recorded(_model.timelines(recording), "the timelines", "kernels"),
        Heading(2, "Decode and its floor"),
        *_if_recorded(_model.decode(recording), "the study of decode", "kernels"),
        Heading(2, "Each optimization's effect"),
        *_if_recorded(_model.effects(recording), "the ablation", "ablation"),
        Heading(2, "Interactions"),
        *_if_recorded(_model.interactions(recording), "the ablation", "ablation"),
        Heading(2, "The kernels"),
        *_if_recorded(_ladders(recording), "the kernels' times", "kernels"),
        Heading(2, "Evidence"),
        *_if_recorded(_exhibits(recording), "the kernels' times", "kernels"),
        *(_sweeps(recording) or [Heading(2, "Sweeps"), _lacking("sweeps that ran", "sweeps")]),
        Heading(2, "Correctness"),
        *kernel_checks(recording),
        *sweep_failures(recording),
        *model_agreement(agreed),
        *_tables.perplexities(recording),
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
    dated = [result for result in recording._results.values() if hasattr(result, "stale")]
    stale = sum(result.stale for result in dated)
    freshness = (
        f"{stale:,} of its {len(dated):,} results are stale: a kernel has changed since, and they are marked so."
        if stale
        else "None of its results is stale: each is of the kernels as they are now."
    )
    yield Paragraph(
        "Times are medians, in microseconds (us). Sectors, conflicts, hit rates and DRAM bytes were counted by Nsight "
        f"Compute, and a modelled time comes from a formula. {freshness}"
    )
    if measured and (measured.failures or measured.skipped):
        yield Paragraph("These could not be measured. Where an earlier run had a result, the report shows that one.")
        rows = [{"Entry": entry, "Why": reason} for entry, reason in measured.failures.items()]
        yield Table("not measured", rows + [{"Entry": "skipped", "Why": reason} for reason in measured.skipped])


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
    yield _tables.ceilings(recording.ceilings)


def _cells(recording: Recording) -> Cells:
    if not recording.benchmarks:
        raise NotRecordedError
    return Cells(recording)


def _ladders(recording: Recording) -> Iterator[Part]:
    cells = _cells(recording)
    yield Paragraph(f"Each op has a ladder of variants, and each rung adds one idea. {_tables.READING}")
    timed = {op.name: cells.benchmarks(_evidence.rungs(op)) for op in OPS.values()}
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
        if len(timed[op.name]) > 2:  # the table says as much of two
            yield Picture(f"{op.name} ladder", ladder(op.name, recording=recording))
        yield from _tables.ladder(op, cells)


def _exhibits(recording: Recording) -> Iterator[Part]:
    cells = _cells(recording)
    yield Paragraph("Each table changes one thing, and puts the time beside the counts that should explain it.")
    for exhibit in _evidence.exhibits():
        yield from _tables.evidence(exhibit, cells)


def _sweeps(recording: Recording) -> list[Part]:
    tables: list[Part] = list(_tables.sweeps(recording))
    if not tables:
        return []
    largest = max(recording.sweeps, key=lambda sweep: len(sweep.rows))
    pictures = [Picture("sweep", sweep_map(largest)), Picture("prediction", sweep_prediction(largest))]
    return [*tables, Heading(3, "The largest sweep"), *pictures]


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
