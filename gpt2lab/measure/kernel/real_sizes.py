"""What only a real size shows of a launch, found from its listing, as the emulator cannot run such a size."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, takewhile

from gpt2lab.errors import KernelError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.ops.call import lay_out, why_not_at
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.emulated import check_registers
from gpt2lab.runtime.shapes import ShapeDevice

_MOST_ELEMENTS = 1 << 23
_MOST_FLOPS = 1 << 26
_ELEMENTS_A_THREAD = 4  # two that it reads and two that it writes, so that a loop over them goes round


def refusal_at(case: Case, card: Card) -> str | None:
    """Why the card would refuse to launch the case, if it would."""
    try:
        for launch in _listed(case, card):
            check_registers(launch, card)
    except KernelError as error:
        return str(error)
    return None


def past_the_grids_cap(start: Case, card: Card) -> list[Case]:
    """If the grid stops growing with the op's first size, a case so large that its blocks must loop over the work."""
    size = start.op.sizes[0]
    doubled = (Case(start.variant, start.shape | {size: start.shape[size] << n}, start.precision) for n in count())
    threads = []
    with suppress(KernelError):  # the launch has reached a limit, which is a fault only at a real shape
        for case in takewhile(lambda each: each.is_within(_MOST_ELEMENTS, _MOST_FLOPS), doubled):
            if not why_not_at(case.variant, case.shape):
                threads.append((case, [math.prod((*each.grid, *each.block)) for each in _listed(case, card)]))
    capped = [case for case, each in threads if each == threads[-1][1]][1:]
    return [each for each in capped if each.op.elements(each.shape) >= _ELEMENTS_A_THREAD * max(threads[-1][1])][:1]


def _listed(case: Case, card: Card) -> Sequence[Launch]:
    return lay_out(case.op, case.variant, case.shape, case.precision, ShapeDevice(card)).launches
