"""A kernel's code as a walk needs it: basic blocks, the few actions of each that must run, and the loops."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from gpt2lab.emulator.faults import place
from gpt2lab.emulator.instructions.batch import Action, Batch, Reader, reader
from gpt2lab.emulator.instructions.steps import decode
from gpt2lab.emulator.instructions.transfers import space_of
from gpt2lab.emulator.lanes import EVERYONE
from gpt2lab.emulator.ptx.flow import basic_blocks, live_registers, successors_of
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, UnsupportedError
from gpt2lab.emulator.sampling.bulk import bulk_copy
from gpt2lab.emulator.sampling.laps import Loop
from gpt2lab.emulator.sampling.slicing import Slicer, is_access, is_bulk_copy, is_wait
from gpt2lab.errors import NotEmulatedError

_ACCESS_EFFORT = 3  # an access takes about so many times as long to run as a sum


class Move(NamedTuple):
    instruction: Instruction
    action: Action
    guard: Reader | None


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """One basic block."""

    moves: list[Move]  # for the branches, and for the addresses in global memory
    studied_moves: list[Move]  # the same, and the other accesses
    effort: int
    live: int  # a bit for each register that is needed on arrival
    last: Instruction
    guard: Reader | None  # of `last`
    successors: list[int]  # the targets of a branch come first


class Route:
    """Threads never wait here: a barrier is passed at once, and an mbarrier's phase has always ended."""

    def __init__(self, code: list[Instruction], slicer: Slicer, needed: Collection[Instruction]) -> None:
        self.blocks, self.needed, self._slicer = basic_blocks(code), needed, slicer
        position = {instruction: at for at, instruction in enumerate(code)}
        number = {position[block[0]]: at for at, block in enumerate(self.blocks)}
        live, successors = live_registers(code), successors_of(code)
        self.stretches = [
            self._stretch(block, live[position[block[0]]], [number[at] for at in successors[position[block[-1]]]])
            for block in self.blocks
        ]
        ends = {head: end for end, each in enumerate(self.stretches) for head in each.successors if head <= end}
        self.loops = {head: self._loop(head, end) for head, end in ends.items()}

    def _stretch(self, block: list[Instruction], live: int, successors: list[int]) -> Stretch:
        studied = [_move(each) for each in block if each in self.needed or is_access(each) or is_wait(each)]
        moves = [
            move
            for move in studied
            if move.instruction in self.needed or is_wait(move.instruction) or _may_be_global(move.instruction)
        ]
        return Stretch(
            moves=moves,
            studied_moves=studied,
            effort=1 + sum(_ACCESS_EFFORT if is_access(move.instruction) else 1 for move in moves),
            live=live,
            last=block[-1],
            guard=_guard(block[-1]),
            successors=successors,
        )

    def _loop(self, head: int, end: int) -> Loop:
        inside = range(head, end + 1)
        body = [instruction for at in inside for instruction in self.blocks[at]]
        exits = [self.stretches[at] for at in inside if any(to not in inside for to in self.stretches[at].successors)]
        ways_out = [to for each in exits for to in each.successors if to not in inside]
        written = {register for each in body if each in self.needed for register in each.written if register.size > 1}
        accesses = [each for each in body if is_access(each)]
        return Loop(
            head=head,
            end=end,
            way_out=max((to for to in ways_out if all(each.name != "trap" for each in self.blocks[to])), default=None),
            carried=[each for each in written if self.stretches[head].live >> each.index & 1],
            tests=self._tests([each.last for each in exits], set(body)),
            is_polling=bool(accesses) and all(map(_polls, accesses)) and self._exits_on(accesses, exits),
        )

    def _tests(self, branches: list[Instruction], body: set[Instruction]) -> list[Instruction]:
        found: dict[Instruction, None] = {}
        waiting = list(branches)
        while waiting:
            predicates = [register for register in waiting.pop().read if register.size == 1]
            makers = [each for each in self._slicer.makers_of(predicates) if each in body and each not in found]
            found |= dict.fromkeys(makers)
            waiting += makers
        return [each for each in found if each.name == "setp" and each.types[-1][0] in "sub" and each in self.needed]

    def _exits_on(self, loads: list[Instruction], exits: list[Stretch]) -> bool:
        """Whether their values decide an exit, and they read the same addresses in every lap."""
        seen: set[Instruction] = set()
        waiting = [each.last for each in exits]
        while waiting:
            makers = set(self._slicer.makers_of(waiting.pop().read)) - seen
            seen |= makers
            waiting += [each for each in makers if not is_access(each)]
        return not seen.isdisjoint(loads)


def _polls(access: Instruction) -> bool:
    return access.name == "atom" or (access.name == "ld" and access.has("volatile", "relaxed", "acquire", "cv"))


def _may_be_global(instruction: Instruction) -> bool:
    return is_access(instruction) and (instruction.has("global") or space_of(instruction) is None)


def _guard(instruction: Instruction) -> Reader | None:
    return reader(instruction.guard, TYPES["pred"]) if instruction.guard else None


def _move(instruction: Instruction) -> Move:
    def pass_wait(batch: Batch) -> None:
        batch.write(instruction.written[0], EVERYONE)

    try:
        if is_wait(instruction):
            action: Action = pass_wait
        else:
            action = bulk_copy(instruction) if is_bulk_copy(instruction) else decode(instruction)[1]
    except UnsupportedError:
        raise NotEmulatedError(
            f"The emulator does not support {instruction.opcode} (at {place(instruction)}). This kernel needs a GPU."
        ) from None
    return Move(instruction, action, _guard(instruction))
