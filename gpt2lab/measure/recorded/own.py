"""What a recording keeps of a user's own kernels. Their source is kept as text, and is never compiled or run."""

from dataclasses import dataclass
from pathlib import Path

from gpt2lab.measure.kernel.case import Case, case_for, first_allowed
from gpt2lab.measure.kernel.check import Check
from gpt2lab.measure.results import Benchmark, Footprint, Sweep, Traffic
from gpt2lab.ops.call import first_suited, why_not_at, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import Listing, listing_device, variant_headers, variant_program
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.device import Device

OWN_KINDS = ("own_kernel", "own_models")


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one kernel at one shape. They hold for any variant that launches the same code in the same way."""

    code: str  # what `code_hash` gave
    benchmark: Benchmark
    traffic: Traffic | None = None
    footprint: Footprint | None = None


@dataclass(frozen=True, kw_only=True)
class OwnKernel:
    op: str
    variant: str
    precision: str
    code: str  # what `code_hash` gave for its main case
    sources: dict[str, str]  # what `own_sources` gave
    checks: tuple[Check, ...]
    figures: tuple[Figures, ...] = ()  # its own and those of the shipped kernels beside it; none if it is wrong
    sweep: Sweep | None = None
    notes: tuple[str, ...] = ()  # why something was not measured


@dataclass(frozen=True, kw_only=True)
class ModelRow:
    kernels: tuple[str, ...]  # such as "attention/my_flash"
    prefill_microseconds: float
    decode_microseconds: float


@dataclass(frozen=True, kw_only=True)
class OwnModels:
    """GPT-2 124M with the graph decoder, and the baseline's kernel for each op that the user has a kernel for.

    Each row puts some of the user's kernels in their place. The first has none, and the last the best of each op.
    """

    precision: str
    tokens: int  # of the prefill, in one row
    codes: dict[str, str]  # by kernel
    rows: tuple[ModelRow, ...]
    fastest: ModelRow  # the lab's own best, with the same decoder
    notes: tuple[str, ...] = ()


def key_of(variant: Variant) -> str:
    return f"{variant.op}/{variant.name}"


def main_case(variant: Variant) -> Case:
    """At the first of GPT-2's shapes that it takes, or else at a small one."""
    op = op_of(variant)
    return first_allowed(variant, [*op.real_shapes, op.teaching_shape, *op.large_shapes, *op.awkward_shapes])


def code_hash(case: Case, architecture: str) -> str:
    """Of its source and headers without their comments, its constants and its launches. Nothing is compiled."""
    device = listing_device(architecture)
    return Listing.of([variant_program(case.variant, case.shape, case.precision, device)], architecture).source_hash


def companions(case: Case, device: Device) -> list[Case]:
    """The shipped kernels that it is set beside: the baseline's, its parent, and the one that `fastest` takes."""
    op, shape, precision = case.op, case.shape, case.precision
    able = {
        each.name: each
        for each in op.variants
        if precision in each.precisions and not (why_not_on(each, device) or why_not_at(each, shape))
    }
    best = first_suited([able[name] for name in op.fastest if name in able], shape, device)
    names = {op.variants[0].name, case.variant.parent, best and best.name}
    return [case_for(each, shape, precision) for name, each in able.items() if name in names]


def own_sources(variant: Variant) -> dict[str, str]:
    """Its file and its own headers, by their names alone."""
    texts = variant_headers(variant).texts
    headers = {Path(name).name: text for name, text in texts.items() if name[0] == "." or Path(name).is_absolute()}
    return {Path(variant.file).name: variant.source or "", **headers}
