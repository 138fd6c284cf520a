"""What a kernel's code says, before it runs, about its accesses: which arrays it may write, and which are flags."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

from gpt2lab.emulator.ptx.flow import successors_of
from gpt2lab.emulator.ptx.syntax import Address, Instruction, Operand, Register, Symbol, leaves

_INDICES = "%tid.", "%ntid.", "%ctaid.", "%nctaid."


class Role(Enum):
    """What an access is to the race detector."""

    READ = auto()
    POLL = auto()  # a read that expects others to write meanwhile
    WRITE = auto()
    VOLATILE = auto()  # a write that a poll may watch, but that is data to everyone else
    ATOMIC = auto()  # also a relaxed or releasing store
    BLOCK_ATOMIC = auto()  # atomic only among the threads of one block


def _computes(instruction: Instruction) -> bool:
    return instruction.name not in ("ld", "atom")


class Dataflow:
    """The compiler gives nearly every value a register of its own, so the order of the code can be left out."""

    def __init__(self, code: list[Instruction]) -> None:
        self._makers: defaultdict[int, list[Instruction]] = defaultdict(list)
        self._users: defaultdict[int, list[Instruction]] = defaultdict(list)
        for instruction in code:
            for register in instruction.written:
                self._makers[register.index].append(instruction)
            for register in instruction.read:
                self._users[register.index].append(instruction)
        self.roles = dict.fromkeys(self._polls(code), Role.POLL)
        self.roles |= {each: role for each in code if (role := _role_of_write(each))}
        # These learn what the writer of a flag knew. An atomic whose result is unused tells its thread nothing.
        self.acquiring = {each for each, role in self.roles.items() if role is Role.POLL or self._is_used(each, code)}
        # A volatile load stays in the code though nothing uses its value, and then it races with nothing.
        self.unused_loads = {each for each in code if each.name == "ld" and not self._users_of([each])}
        self.unused_loads -= self.acquiring
        self.written_symbols = self._written_symbols(code)
        flags = [each for each in self.acquiring if not each.has("shared", "shared::cta", "shared::cluster")]
        loops = _loops(code) if flags else []
        self.waits_for_other_blocks = any(self._ends_loop(each, loops) for each in flags)

    def _is_used(self, atomic: Instruction, code: list[Instruction]) -> bool:
        """A result that is only stored, in a global array that the kernel never loads, is of no use to the kernel."""
        reached = self._reached_from(atomic)
        stores = [each for each in reached if each.name == "st" and each.has("global") and not each.guard]
        if any(not each.written or each.name in ("ld", "atom") for each in reached.difference(stores)):
            return True
        if not stores:
            return False
        targets = [each.operands[0] for each in stores]
        arrays = self._arrays_behind(targets)
        loaded = self._arrays_behind([each.operands[1] for each in code if each.name == "ld" and not each.has("param")])
        return atomic in self.sources(targets) or arrays is None or loaded is None or not arrays.isdisjoint(loaded)

    def _polls(self, code: list[Instruction]) -> set[Instruction]:
        """`volatile` alone makes no flag: a tree of sums in volatile memory races like any other."""
        loads = [each for each in code if each.name == "ld"]
        volatile = [each for each in loads if each.has("volatile", "cv", "cg")]
        loops = _loops(code) if volatile else []
        flags = [each for each in volatile if self._is_waited_for(each, loops)]
        # The compiler may copy a loop's first lap out of it.
        addresses, lines = {each.operands[1] for each in flags}, {each.locations for each in flags if each.locations}
        polls = {each for each in volatile if each.operands[1] in addresses or each.locations in lines}
        polls |= {each for each in loads if each.has("relaxed", "acquire")}
        for swap in (each for each in code if each.name == "atom" and each.has("cas")):
            guesses = self.sources([swap.operands[2]])  # a guess that is stale only costs another try
            polls |= {each for each in guesses if each.name == "ld" and not each.has("param")}
        return polls

    def _is_waited_for(self, load: Instruction, loops: list[tuple[set[Instruction], set[Instruction]]]) -> bool:
        """Whether its value ends a loop around it, or does nothing but steer."""
        return (load.has("volatile") and self.ends_of(load) == {"bra"}) or self._ends_loop(load, loops)

    def _ends_loop(self, load: Instruction, loops: list[tuple[set[Instruction], set[Instruction]]]) -> bool:
        reached = self._reached_from(load)
        return any(load in body and not exits.isdisjoint(reached) for body, exits in loops)

    def ends_of(self, instruction: Instruction) -> set[str]:
        """The names of the instructions with no result that its own result gets to."""
        return {each.name for each in self._reached_from(instruction) if not each.written}

    def _reached_from(self, instruction: Instruction) -> set[Instruction]:
        reached = found = self._users_of([instruction])
        while found := self._users_of(found) - reached:
            reached = reached | found
        return reached

    def _written_symbols(self, code: list[Instruction]) -> set[str] | None:
        """The parameters and variables that the addresses of global writes come from. None if it could be any."""
        writes = [each for each in code if each.name in ("st", "atom", "red") or each.has("store")]
        writes = [each for each in writes if not each.has("shared", "shared::cta", "shared::cluster", "local", "param")]
        addresses = [operand for each in writes for operand in each.operands if isinstance(operand, Address)]
        bulk_targets = (each.operands[0] for each in code if each.has("bulk_group"))
        addresses += [Address(each.base, 0) for each in bulk_targets if isinstance(each, Address)]
        return self._arrays_behind(addresses)

    def _arrays_behind(self, addresses: Sequence[Operand]) -> set[str] | None:
        sources = self.sources(addresses)
        if any(each.name in ("ld", "atom") and each.dtype.itemsize == 8 and not _is_argument(each) for each in sources):
            return None
        operands = leaves(
            (*addresses, *(each.operands for each in sources if not (each.has("param") and each.dtype.itemsize < 8)))
        )
        return {each.name for each in operands if isinstance(each, Symbol) and each.name[:-1] not in _INDICES}

    def _users_of(self, instructions: Iterable[Instruction]) -> set[Instruction]:
        return {user for each in instructions for register in each.written for user in self._users[register.index]}

    def sources(
        self, operands: Iterable[Operand], through: Callable[[Instruction], bool] = _computes
    ) -> set[Instruction]:
        """The instructions that these values come from, `through` those of a kind: by default back to the loads."""
        found: set[Instruction] = set()
        waiting = [leaf for leaf in leaves(tuple(operands)) if isinstance(leaf, Register)]
        while waiting:
            for maker in self._makers[waiting.pop().index]:
                if maker not in found:
                    found.add(maker)
                    waiting += maker.read if through(maker) else []
        return found


def _role_of_write(instruction: Instruction) -> Role | None:
    if instruction.name in ("atom", "red") or (instruction.name == "st" and instruction.has("relaxed", "release")):
        return Role.BLOCK_ATOMIC if instruction.has("cta") else Role.ATOMIC
    return Role.VOLATILE if instruction.name == "st" and instruction.has("volatile") else None


def _is_argument(load: Instruction) -> bool:
    """Whether it reads one of the kernel's own parameters. The parser numbers those of a call, after a dot."""
    base = leaves(load.operands[1])[0]
    return load.has("param") and isinstance(base, Symbol) and "." not in base.name


def _loops(code: list[Instruction]) -> list[tuple[set[Instruction], set[Instruction]]]:
    """Each loop's instructions, and those of them that can leave it."""
    successors = successors_of(code)
    ends = {head: end for end, following in enumerate(successors) for head in following if head <= end}
    bodies = [range(head, end + 1) for head, end in ends.items()]
    return [
        ({code[at] for at in body}, {code[at] for at in body if any(to not in body for to in successors[at])})
        for body in bodies
    ]
