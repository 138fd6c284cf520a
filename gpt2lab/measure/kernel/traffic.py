"""Counts what a kernel asks of the memory system, with Nsight Compute or in the emulator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpt2lab.emulator.analysis.traffic import Counts, Totals
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.measure.kernel.nsight import count
from gpt2lab.measure.results import Traffic
from gpt2lab.ops.call import emulated_card, emulator_for, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program

# Beyond either of these, only device="emulator" emulates.
_MOST_EMULATED_FLOPS = 1 << 28
_MOST_EMULATED_BYTES = 1 << 25


def traffic_many(cases: Sequence[Case]) -> list[Traffic]:
    """Count many cases in one process of the profiler. Raises NoCountersError where there are none to be had."""
    device = gpu()
    for case in cases:
        if reason := why_not_on(case.variant, device):
            raise LabError(reason)
    counted = count(cases, device.capability) if cases else []
    return [
        _traffic(case, "counted", gpu=device.description, **figures)
        for case, figures in zip(cases, counted, strict=True)
    ]


def emulated_traffic(case: Case, card: Card | None = None) -> Traffic:
    """A variant's code and its grid may depend on the card: give a GPU's to get its launches."""
    case.refuse_if_too_large_to_emulate()
    device = Emulator(card or emulated_card(case.variant), count=True)
    program = Program(device, case.alignment)
    case.add_to(program)
    program.run()
    launches = sum(step.launch is not None for step in program.steps)
    return _traffic(case, "emulated", launches=launches, lines=device.counts.lines, **_totals(device.counts))


def why_not_emulated(case: Case) -> str | None:
    """Why `traffic` does not choose the emulator for this case, or None if it may."""
    if why_not_on(case.variant, emulator_for(case.variant)):
        return f"{case.variant.op}/{case.variant.name} cannot be emulated"
    if op_of(case.variant).flops(case.shape) > _MOST_EMULATED_FLOPS or case.least_bytes > _MOST_EMULATED_BYTES:
        return f"{case} is too large to emulate"
    return None


def least_traffic(case: Case) -> Traffic:
    """Only what the op's formula gives: the fewest bytes that any kernel must move."""
    return _traffic(case, "modelled")


def _totals(counts: Counts) -> dict[str, int]:
    return {field.name: getattr(counts, field.name) for field in dataclasses.fields(Totals)}


def _traffic(case: Case, origin: str, **figures: Any) -> Traffic:
    return Traffic(**case.identity, alignment=case.alignment, origin=origin, least_bytes=case.least_bytes, **figures)
