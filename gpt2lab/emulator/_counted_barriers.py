"""`bar.sync number, threads`: a barrier at which only some of a block's warps meet, from whichever lines they come."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from gpt2lab.emulator._batch import Batch, reader
from gpt2lab.emulator._faults import FaultError
from gpt2lab.emulator._lanes import WARP, any_along, compact, first_of, spread, uniform
from gpt2lab.emulator._program import Step
from gpt2lab.emulator._syntax import TYPES

_BARRIERS = 16


def passing_counted_barriers(
    steps: list[Step], waiting: Mapping[int, np.ndarray], alive: np.ndarray, batch: Batch
) -> Iterator[tuple[int, np.ndarray]]:
    """Of the waiting groups, the position and the threads of each whose barrier is full. A warp counts as 32."""
    meetings: defaultdict[int, list[tuple[int, np.ndarray, np.ndarray]]] = defaultdict(list)
    for position, mask in waiting.items():
        if (instruction := steps[position].instruction).is_counted_barrier:
            numbers, wanted = (reader(operand, TYPES["u32"])(batch) for operand in instruction.operands)
            if (wrong := mask & ((numbers >= _BARRIERS) | (wanted % WARP != 0) | (wanted == 0))).any():
                detail = f"a barrier's number must be below {_BARRIERS}, and its threads a positive multiple of {WARP}."
                raise FaultError("divergent barrier", detail, wrong, instruction)
            for number in np.unique(numbers).tolist():
                meetings[number].append((position, mask & (numbers == number), wanted))
    for parties in meetings.values():
        present = met = uniform(0, bool)
        for _, mask, _ in parties:
            present = present | mask
        whole_warps = any_along(present, (2,)) & ~any_along(alive & ~present, (2,))
        threads = WARP * spread(whole_warps, (*batch.shape[:2], 1)).sum(axis=1, keepdims=True)
        for position, mask, wanted in parties:
            if (surplus := mask & (threads > wanted)).any():
                detail = f"{first_of(surplus, threads)} threads come to a barrier for {first_of(surplus, wanted)}."
                raise FaultError("divergent barrier", detail, surplus, steps[position].instruction)
            if (passing := compact(mask & whole_warps & (threads == wanted))).any():
                met = met | passing
                yield position, passing
        if met.any():
            batch.meetings += 1
            if batch.memory.races:
                batch.memory.races.counted_barrier(met)
