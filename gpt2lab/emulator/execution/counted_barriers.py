"""The numbered barriers at which only some of a block's warps meet: `bar.sync number, threads` and `bar.arrive`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Batch, reader
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.lanes import EVERYONE, WARP, any_along, compact, first_of, spread
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction

_BARRIERS = 16


class _Party(NamedTuple):
    position: int
    instruction: Instruction
    mask: np.ndarray
    wanted: np.ndarray  # how many threads it takes the barrier to be for


def passing_counted_barriers(
    steps: list[Step], waiting: Mapping[int, np.ndarray], alive: np.ndarray, batch: Batch
) -> Iterator[tuple[int, np.ndarray]]:
    """Of the waiting groups, the position and the threads of each that may go on. A warp counts as 32."""
    meetings: defaultdict[int, list[_Party]] = defaultdict(list)
    for position, mask in waiting.items():
        if (instruction := steps[position].instruction).is_counted_barrier:
            numbers, wanted = (reader(operand, TYPES["u32"])(batch) for operand in instruction.operands)
            if (wrong := mask & ((numbers >= _BARRIERS) | (wanted % WARP != 0) | (wanted == 0))).any():
                detail = f"a barrier's number must be below {_BARRIERS}, and its threads a positive multiple of {WARP}."
                raise FaultError("divergent barrier", detail, wrong, instruction)
            for number in np.unique(numbers).tolist():
                meetings[number].append(_Party(position, instruction, mask & (numbers == number), wanted))
    for number, parties in meetings.items():
        yield from _meet(number, parties, alive, batch)


def _meet(number: int, parties: list[_Party], alive: np.ndarray, batch: Batch) -> Iterator[tuple[int, np.ndarray]]:
    present = ahead = batch.gone_ahead.get(number, ~EVERYONE)
    for party in parties:
        present = present | party.mask
    whole_warps = any_along(present, (2,)) & ~any_along(alive & ~present, (2,))
    threads = WARP * spread(whole_warps, (*batch.shape[:2], 1)).sum(axis=1, keepdims=True)
    going = learning = is_full = ~EVERYONE
    for position, instruction, mask, wanted in parties:
        if (surplus := mask & (threads > wanted)).any():
            detail = f"{first_of(surplus, threads)} threads come to a barrier for {first_of(surplus, wanted)}."
            raise FaultError("divergent barrier", detail, surplus, instruction)
        passing = mask & whole_warps & (threads == wanted)
        is_full = is_full | any_along(passing, (1, 2))
        if instruction.has("arrive"):
            passing = mask & whole_warps
            ahead = ahead | passing
        else:
            learning = learning | passing
        if passing.any():
            going = going | passing
            yield position, compact(passing)
    if not going.any():
        return
    batch.gone_ahead[number] = compact(ahead & ~is_full)
    batch.meetings += 1
    if races := batch.memory.races:
        races.arrive_at_counted_barrier(number, going)
        races.pass_counted_barrier(number, learning)
