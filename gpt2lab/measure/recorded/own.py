"""What a recording keeps of a user's own kernels. Their source is kept as text, and is never compiled or run."""

from dataclasses import dataclass

from gpt2lab.measure.kernel.case import Case, first_allowed
from gpt2lab.measure.kernel.check import Check
from gpt2lab.measure.results import Benchmark, Footprint, Sweep, Traffic
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import Listing, listing_device, variant_program
from gpt2lab.ops.variant import Variant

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
    sources: dict[str, str]  # its file and its own headers, by their names alone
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


def companions(variant: Variant) -> list[Variant]:
    """The shipped kernels that it is set beside: the baseline's, its parent, and those that `fastest` may take."""
    op = op_of(variant)
    names = {op.variants[0].name, variant.parent, *op.fastest}
    return [each for each in op.variants if each.name in names and each.name != variant.name]
