"""From Volta on, the lanes of a warp may meet from two branches: at a __syncwarp, a shuffle or a vote in each."""

import copy
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gpt2lab.emulator.execution.undefined import set_undefined
from gpt2lab.emulator.instructions.batch import Batch, Undefined, as_type
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.lanes import EVERYONE, ballot, compact, uniform
from gpt2lab.emulator.ptx.syntax import Register
from gpt2lab.emulator.regions import element_type

_Groups = dict[int, np.ndarray]
_EXCHANGES = "shfl", "vote", "match", "redux"


def meeting_lanes(steps: list[Step], waiting: _Groups, alive: np.ndarray, batch: Batch) -> Iterator[_Groups]:
    """Run the instructions whose lanes have all come to one of the same opcode. Gives the threads that go on."""
    alike = defaultdict[str, _Groups](dict)
    for position, mask in waiting.items():
        instruction = steps[position].instruction
        if instruction.has("warp") or (instruction.name in _EXCHANGES and type(instruction.operands[1]) is Register):
            alike[instruction.opcode][position] = mask
    for groups in alike.values():
        present, members = ~EVERYONE, uniform(0, np.uint32)
        for position, mask in groups.items():
            read_members = steps[position].operand
            assert read_members is not None
            present, members = present | mask, np.where(mask, read_members(batch), members)
        meeting = present & (ballot(alive & ~present) & members == 0)
        groups = {position: compact(mask & meeting) for position, mask in groups.items() if (mask & meeting).any()}
        if not groups:
            continue
        if steps[min(groups)].instruction.has("warp"):
            if batch.memory.races:
                batch.memory.races.warp_barrier(meeting, members)
        elif any(_leads_to_another(steps, position, groups) for position in groups):
            continue  # some lanes have skipped an exchange, and the next would be taken for it
        else:
            _exchange(steps, groups, meeting, batch)
        yield groups


def _leads_to_another(steps: list[Step], start: int, groups: _Groups) -> bool:
    reached = {start}
    for position in range(start, max(groups)):
        if position in reached:
            reached.update(steps[position].successors)
    return any(position > start and position in reached for position in groups)


def _exchange(steps: list[Step], groups: _Groups, meeting: np.ndarray, batch: Batch) -> None:
    """Each instruction runs aside for all the lanes, on what each offers, and its own lanes keep the result."""
    offers = {at: each for at in groups if isinstance(each := steps[at].instruction.operands[1], Register)}
    dtype = element_type(offers[min(groups)].size)
    values, bits, origin = uniform(0, dtype), uniform(0, dtype), None
    for position, offer in offers.items():
        value = as_type(batch.registers[offer.index], dtype) ^ offer.negated
        values = np.where(groups[position], value, values)
        if held := batch.undefined.get(offer.index):
            bits, origin = np.where(groups[position], held.bits, bits), held.origin
    for position, offer in offers.items():
        aside = copy.copy(batch)
        aside.registers, aside.undefined = batch.registers.copy(), batch.undefined.copy()
        aside.mask, aside.protected, aside.registers[offer.index] = meeting, 0, values ^ offer.negated
        if origin:
            aside.undefined[offer.index] = Undefined(bits, origin)
        steps[position].action(aside)
        batch.mask, batch.protected = groups[position], ~0
        for result in steps[position].instruction.written:
            batch.write(result, aside.registers[result.index])
            set_undefined(batch, result, *aside.undefined.get(result.index, (None, None)))
    if batch.memory.races:
        batch.memory.races.exchange(meeting)
