"""The report's sections on the whole model."""

from collections.abc import Iterator, Mapping

from gpt2lab.measure import _tables
from gpt2lab.measure._cells import number, staleness
from gpt2lab.measure._document import Marked, Paragraph, Table
from gpt2lab.measure._recording import NotRecordedError, Recording
from gpt2lab.views._ablation_plots import plot_ablation, plot_interactions
from gpt2lab.views._decode_plots import plot_decode_study
from gpt2lab.views._report._page import Part, Picture
from gpt2lab.views._timeline import timeline
from gpt2lab.views._waterfall import waterfall


def presets(recording: Recording) -> Iterator[Part]:
    result = recording.ablation
    before, after = result.baseline, result.fastest
    yield Paragraph(
        Marked(
            f"`fastest` runs prefill {number(after.prefill_speedup)} times as fast as `baseline`, and decode "
            f"{number(after.decode_speedup)} times. `baseline` is each op's naive kernel in float32, with no fusion "
            "and no KV cache. `fastest` takes the best of the lab's own kernels that the card can run."
        )
    )
    yield _tables.workloads(result)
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


def steps(recording: Recording) -> Iterator[Part]:
    yield Paragraph("Each step between the two keeps those above it, so what it is worth depends on the order.")
    yield Picture("waterfall", waterfall(recording=recording))


def timelines(recording: Recording) -> Iterator[Part]:
    if not recording.timelines:
        raise NotRecordedError
    for index, (name, result) in enumerate(sorted(recording.timelines.items()), 1):
        yield Paragraph(f"The timeline of {name}:")
        yield Picture(f"timeline {index}", timeline(result))


def decode(recording: Recording) -> Iterator[Part]:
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


def effects(recording: Recording) -> Iterator[Part]:
    result = recording.ablation
    yield Paragraph(
        "What an optimization is worth depends on what else is slow, so each is measured twice. Added alone to the "
        "baseline, all but the few that touch its slowest kernel seem to do nothing. Taken from the final model, each "
        "shows what it is worth once the others are in place."
    )
    yield Picture("removed", plot_ablation(result))
    yield from _tables.removed(result)
    yield from _tables.alone(result)
    yield Paragraph(
        "A change can bring others along: a float16 kernel moves the whole model to float16, and a decode kernel "
        "needs the KV cache. The second column says what each row ran in."
    )


def interactions(recording: Recording) -> Iterator[Part]:
    yield Picture("interactions", plot_interactions(recording.ablation))
    yield from _tables.pairs(recording.ablation)
    yield Paragraph(
        "Two optimizations of different kernels have a synergy above 1, because each makes the other's share of the "
        "time larger. Two that remove the same cost have one below 1: only the first of them can save it."
    )
