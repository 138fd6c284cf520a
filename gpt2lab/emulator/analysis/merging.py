"""Predicts which neighbouring shared-memory accesses ptxas joins into one wide access.

The PTX of a tiled matmul reads a row of a tile one float at a time, but the machine code reads four at once. Only
the traffic counts depend on this. The rules below are read off ptxas's output for sm_90:

- The accesses lie in one basic block, add constants to the same register, and nothing between them may conflict.
- ptxas must be able to prove that the register is a multiple of the merged width.
- Two or four elements merge, into at most 16 bytes. Single bytes never do. A load of four may have one gap.
- A vector load is cut down to the aligned part whose values are used.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from gpt2lab.emulator.ptx.flow import basic_blocks
from gpt2lab.emulator.ptx.syntax import Address, Instruction, Operand, Register, Symbol, leaves
from gpt2lab.emulator.regions import WIDEST_ACCESS

_Run = list[tuple[int, Instruction]]  # accesses that may merge, each with its offset


def mark_merged_accesses(code: list[Instruction], shared_offsets: Mapping[str, int]) -> None:
    """Set `Instruction.merged`. `shared_offsets` says where each shared array starts."""
    alignments = _Alignments(code, shared_offsets)
    used = {register for instruction in code for register in instruction.read}
    for block in basic_blocks(code):
        for (_, base, size), run in _runs(block):
            _merge(run, size, alignments.of(base))
    for instruction in code:
        if instruction.name == "ld" and _is_candidate(instruction) and instruction.merged is None:
            _narrow(instruction, used)


def _is_candidate(instruction: Instruction) -> bool:
    return instruction.name in ("ld", "st") and instruction.has("shared") and not instruction.has("volatile")


def _runs(block: list[Instruction]) -> list[tuple[tuple[str, Operand, int], _Run]]:
    """The accesses of a block, grouped by kind, base and size, and cut wherever they cannot be reordered."""
    runs: list[tuple[tuple[str, Operand, int], _Run]] = []
    current: dict[tuple[str, Operand, int], _Run] = {}
    for instruction in block:
        key = None
        if _is_candidate(instruction) and not instruction.guard:
            is_load = instruction.name == "ld"
            address, data = instruction.operands[is_load], instruction.operands[not is_load]
            assert isinstance(address, Address)
            key = instruction.name, address.base, instruction.dtype.itemsize * len(leaves(data))
            if key not in current:
                runs.append((key, current.setdefault(key, [])))
            current[key].append((address.offset, instruction))
        current = {
            other: run
            for other, run in current.items()
            if other[1] not in instruction.written and (other == key or not _separates(instruction, other[0]))
        }
    return runs


def _separates(instruction: Instruction, kind: str) -> bool:
    """Whether shared loads ("ld") or stores ("st") must stay on their side of this instruction."""
    name = instruction.name
    if name in ("div", "sqrt", "rcp") and instruction.has("rn"):  # these become branches in the machine code
        return True
    if name in ("ld", "ldmatrix", "st", "stmatrix", "atom", "red"):
        may_be_shared = not instruction.has("global", "local", "const", "param")
        return may_be_shared and (kind == "st" or not name.startswith("ld"))
    return name in ("bar", "barrier", "mbarrier", "membar", "fence", "cp")


def _merge(run: _Run, size: int, alignment: int) -> None:
    for count in (4, 2):
        width = count * size
        if size == 1 or width > alignment:
            continue
        groups: defaultdict[int, _Run] = defaultdict(list)
        for offset, instruction in run:
            if instruction.merged is None:
                groups[offset // width].append((offset, instruction))
        for (offset, first), *others in groups.values():
            gaps = count - len({offset, *(other for other, _ in others)})
            if gaps <= (first.name == "ld" and count == 4):
                first.merged = -(offset % width), width
                for _, absorbed in others:
                    absorbed.merged = 0, 0


def _narrow(load: Instruction, used: set[Register]) -> None:
    results = leaves(load.operands[0])
    wanted = [index for index, result in enumerate(results) if result in used]
    for count in (1, 2):
        if wanted and count < len(results) and wanted[0] // count == wanted[-1] // count:
            load.merged = wanted[0] // count * count * load.dtype.itemsize, count * load.dtype.itemsize
            return


class _Alignments:
    """For each register, the largest power of two, up to 16, that provably divides every value it takes."""

    def __init__(self, code: list[Instruction], shared_offsets: Mapping[str, int]) -> None:
        self.shared_offsets = shared_offsets
        self.registers: dict[Register, int] = {}
        changed = True
        while changed:  # start from 16, and lower until every assignment agrees
            changed = False
            for instruction in code:
                for register in instruction.written:
                    if (alignment := self._of_result(instruction)) < self.of(register):
                        self.registers[register], changed = alignment, True

    def of(self, operand: Operand) -> int:
        if isinstance(operand, Register):
            return self.registers.get(operand, WIDEST_ACCESS)
        number = self.shared_offsets.get(operand.name) if isinstance(operand, Symbol) else operand
        return math.gcd(number, WIDEST_ACCESS) if isinstance(number, int) else 1

    def _of_result(self, instruction: Instruction) -> int:
        name, (result, *operands) = instruction.name, instruction.operands
        if isinstance(result, tuple) or instruction.has("hi") or any(kind[0] == "f" for kind in instruction.types):
            return 1
        known = [self.of(operand) for operand in operands]
        if name in ("mov", "cvt", "cvta", "neg", "add", "sub", "or", "xor", "selp", "min", "max"):
            return min(known[:2])
        if name in ("mul", "mad"):
            return min([known[0] * known[1], *known[2:]])
        if name == "shl":
            return known[0] << (operands[1] if isinstance(operands[1], int) else 0)
        return max(known) if name == "and" else 1
