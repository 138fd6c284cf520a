"""Which instructions a run must execute to know its branches and its addresses. The rest need only be counted."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from gpt2lab.emulator.instructions.transfers import space_of
from gpt2lab.emulator.ptx.dataflow import Dataflow
from gpt2lab.emulator.ptx.syntax import Address, Instruction, Register, Symbol, leaves

_ACCESSES = ("ld", "ldu", "st", "atom", "red", "ldmatrix", "stmatrix")
_NEVER_RUN = ("mma", "wmma", "wgmma", "ldmatrix", "stmatrix", "movmatrix", "mbarrier", "call")


def is_access(instruction: Instruction) -> bool:
    """Whether it moves data to or from memory. An argument lies in a register."""
    if instruction.name == "cp":
        return instruction.has("global") and not instruction.has("prefetch")
    if instruction.name == "wmma":
        return not instruction.has("mma")
    return instruction.name in _ACCESSES and not instruction.has("param", "async")


def is_bulk_copy(instruction: Instruction) -> bool:
    return instruction.name == "cp" and instruction.has("bulk") and is_access(instruction)


def is_wait(instruction: Instruction) -> bool:
    return instruction.name == "mbarrier" and instruction.has("test_wait", "try_wait")


class Slicer:
    """Follows values backwards, through registers and through memory. `arrays` are the symbols that lead to one."""

    def __init__(self, code: list[Instruction], arrays: Collection[str]) -> None:
        self._code, self._arrays, self._dataflow = code, arrays, Dataflow(code)
        self.makers: defaultdict[Register, list[Instruction]] = defaultdict(list)
        for instruction in code:
            for register in instruction.written:
                self.makers[_plain(register)].append(instruction)
        self._stores = [each for each in code if _writes(each)]
        self._roots: dict[Instruction, set[str]] = {}

    def needed(self, with_data: bool) -> set[Instruction]:
        """Tensor cores never run, so their sums stay as they were. Without data, no loaded float is computed with."""
        left_out = {each for each in self._code if each.name in _NEVER_RUN or is_bulk_copy(each)}
        left_out |= set() if with_data else self._arithmetic_on_data()
        found: set[Instruction] = set()
        waiting = self.makers_of(register for each in self._code for register in _steering(each))
        while waiting:
            if (instruction := waiting.pop()) in found or instruction in left_out:
                continue
            found.add(instruction)
            waiting += self.makers_of(instruction.read)
            if instruction.name in ("ld", "ldu", "atom"):
                waiting += [each for each in self._stores if each not in found and self._may_feed(each, instruction)]
        return found

    def makers_of(self, registers: Iterable[Register]) -> list[Instruction]:
        return [maker for register in registers for maker in self.makers[_plain(register)]]

    def arrays_of(self, access: Instruction) -> set[str]:
        """Those that its address may come from. None are found if the address was itself loaded."""
        if access not in self._roots:
            address = next(each for each in access.operands if isinstance(each, Address))
            operands = leaves((address, *(each.operands for each in self._dataflow.sources([address]))))
            self._roots[access] = {each.name for each in operands if isinstance(each, Symbol)} & set(self._arrays)
        return self._roots[access]

    def _may_feed(self, store: Instruction, load: Instruction) -> bool:
        if load.has("param") or store.has("param"):
            return load.has("param") and store.has("param") and leaves(load.operands[1]) == leaves(store.operands[0])
        written = "shared" if store.name == "cp" else space_of(store)
        if written and space_of(load) not in (None, written):
            return False
        ours, theirs = self.arrays_of(store), self.arrays_of(load)
        return not ours or not theirs or not ours.isdisjoint(theirs)

    def _arithmetic_on_data(self) -> set[Instruction]:
        loaded = {_plain(register) for each in self._code if is_access(each) for register in each.written}
        count = 0
        while count != (count := len(loaded)):
            for each in self._code:
                if any(_plain(register) in loaded for register in each.read):
                    loaded.update(map(_plain, each.written))
        return {
            each
            for each in self._code
            if any("f" in kind for kind in each.types) and (is_access(each) or not loaded.isdisjoint(each.written))
        }


def _plain(register: Register) -> Register:
    return Register(register.index, register.size) if register.negated else register


def _writes(instruction: Instruction) -> bool:
    return instruction.name in ("st", "atom", "red") or (instruction.name == "cp" and is_access(instruction))


def _steering(instruction: Instruction) -> list[Register]:
    """The registers that decide where its thread goes next, or what it touches."""
    if instruction.name in ("bra", "brx", "exit") or (instruction.name == "cp" and is_access(instruction)):
        return instruction.read
    if not is_access(instruction):
        return []
    addresses = [each for each in instruction.operands if isinstance(each, Address)]
    strides = instruction.operands[2:] if instruction.name == "wmma" else ()
    return [each for each in leaves((instruction.guard, *addresses, *strides)) if isinstance(each, Register)]
