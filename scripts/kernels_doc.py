"""Write docs/kernels.md from the variants' declarations, the shipped recording and scripts/kernels_notes.md."""

import sys
from collections.abc import Iterator
from pathlib import Path

from gpt2lab import LabError, Variant
from gpt2lab.measure.recorded import evidence
from gpt2lab.measure.recorded.recording import Recording, read_recording
from gpt2lab.measure.recorded.store import SHIPPED
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.op import Op
from gpt2lab.report import tables
from gpt2lab.report.document import Block, Heading, Marked, Paragraph, Row, Table, code, markdown

ROOT = Path(__file__).resolve().parents[1]
PAGE, NOTES = ROOT / "docs" / "kernels.md", ROOT / "scripts" / "kernels_notes.md"


def shipped_recording() -> Path:
    """The page is of one card: the first by name."""
    if files := sorted(SHIPPED.glob("*.json")):
        return files[0]
    raise LabError(f"There is no recording in {SHIPPED}. On a GPU, run: gpt2lab record {SHIPPED}")


def page(recording: Recording) -> str:
    cells, ablation = tables.Cells(recording), recording.ablation
    blocks = [*introduction(recording), Heading(2, "Ladders")]
    for op in OPS.values():
        declared = Table(op.name, [declaration(variant) for variant in op.variants])
        blocks += [Heading(3, op.name), prose(op.summary), *interface(op), declared, *tables.ladder(op, cells)]
    blocks.append(Heading(2, "Evidence"))
    for exhibit in evidence.exhibits():
        blocks += tables.evidence(exhibit, cells)
    blocks += [*tables.perplexities(recording), *tables.sweeps(recording)]
    blocks += [Heading(2, "The whole model"), tables.workloads(ablation)]
    blocks += [*tables.alone(ablation), *map(ratios_only, tables.removed(ablation))]
    blocks += [Heading(3, "Pairs"), *tables.pairs(ablation)]
    if notes := NOTES.read_text(encoding="utf-8").strip():
        blocks += [Heading(2, "Why variants win or lose"), prose(notes)]
    return "\n\n".join(map(markdown, blocks)) + "\n"


def ratios_only(block: Block) -> Block:
    """The times of `fastest` and of its decoders stand in performance.md."""
    if not isinstance(block, Table):
        return block
    return Table(block.name, [{key: row[key] for key in row if not key.endswith(" us")} for row in block.rows])


def prose(text: str) -> Paragraph:
    """Markdown, kept as it is written."""
    return Paragraph(Marked(text))


def introduction(recording: Recording) -> Iterator[Block]:
    yield Heading(1, "The kernels")
    yield prose(
        "<!-- Written by scripts/kernels_doc.py. Edit the declarations or scripts/kernels_notes.md instead. -->"
    )
    yield prose(
        f"Every figure here is recorded: {recording.gpu}, {recording.date}, a driver for {recording.driver}, NVRTC "
        f"{recording.nvrtc}. Times are medians, and sectors, conflicts and DRAM bytes are Nsight Compute's. "
        "`gpt2lab record data/recordings` measures them again ([recordings.md](recordings.md)), and "
        "`make refresh` rewrites this page."
    )
    yield tables.ceilings(recording.ceilings)
    yield prose(
        "Unless its needs say otherwise, a variant runs in both precisions, from sm_75 on. "
        f"A parameter's first value is its default. {tables.READING}"
    )


def interface(op: Op) -> Iterator[Table]:
    arrays = [
        {"Array": code(each.name), "Role": each.role, "Dimensions": Marked(f"`{each.dimensions}`"), "Holds": each.holds}
        for each in op.arrays
    ]
    yield Table(f"{op.name} arrays", arrays)
    if forms := [{"Fused form": code(f"{each.key}={each.name}"), "Does": each.summary} for each in op.forms]:
        yield Table(f"{op.name} forms", forms)


def declaration(variant: Variant) -> Row:
    only = " only" if variant.max_arch == variant.min_arch else ""
    needs = [f"sm_{variant.min_arch}{only}"] if variant.min_arch > 75 else []
    needs += list(variant.precisions) if len(variant.precisions) == 1 else []
    needs += [constraint.text.replace(" to be ", " ") for constraint in variant.constraints]
    needs += [f"{variant.alignment}-byte alignment"] if variant.alignment > 1 else []
    link = f"[`{variant.name}`](../kernels/{variant.op}/{variant.name}.cu)"
    return {
        "Variant": Marked(link if variant.source else f"`{variant.name}`"),
        "Idea": variant.idea,
        "Needs": "; ".join(needs),
        "Fuses": ", ".join(variant.all_fusions),
        "Parameters": "; ".join(f"{name} {', '.join(map(str, each))}" for name, each in variant.parameters.items()),
    }


if __name__ == "__main__":
    try:
        PAGE.write_text(page(read_recording(shipped_recording())), encoding="utf-8", newline="\n")
    except LabError as error:
        sys.exit(str(error))
