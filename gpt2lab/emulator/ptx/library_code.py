"""Tells the branches inside a function such as powf from those that the kernel's author wrote.

PTX gives both the author's line. A library's branch only chooses how a value is computed: its paths meet again with
nothing stored, and its line has no `if` or loop that could have made it.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpt2lab.emulator.ptx.syntax import Instruction, Register, Symbol, leaves, line_of

_STATEMENT = re.compile(r"\b(?:if|for|while|switch)\b")
_CALL_IN_ITS_BODY = re.compile(r"[);].*[\w>]\(")
_EFFECTS = {"atom", "red", "cp", "bar", "barrier", "mbarrier", "fence", "membar", "brx", "call", "exit"}


class Computation(NamedTuple):
    end: int  # the position at which its paths meet
    results: set[Register]


def computation_from(
    start: int, code: list[Instruction], successors: list[list[int]], sources: Mapping[str, str]
) -> Computation | None:
    """What the branch at `start` is part of, or None if it is the author's. The code is in reconverging order."""
    branch = code[start]
    if not branch.locations:
        return None
    place = branch.locations[0]
    line = line_of(sources[place.file], place.line).partition("//")[0]
    if _STATEMENT.search(line) and not _CALL_IN_ITS_BODY.search(line):
        return None
    inside, ahead = {start}, set(successors[start])
    while len(ahead) > 1:
        inside.add(position := min(ahead))
        if not _only_computes(code[position]):
            return None
        ahead = (ahead | set(successors[position])) - inside
    body = [code[position] for position in inside]
    if not ahead or (any(each.name == "st" for each in body) and not any(map(_reads_library_table, body))):
        return None
    return Computation(ahead.pop(), {register for each in body for register in each.written})


def _only_computes(instruction: Instruction) -> bool:
    if instruction.name in ("ld", "st"):
        return instruction.has("local", "param", "const", "nc")
    return instruction.name not in _EFFECTS and not instruction.has("sync")


def _reads_library_table(instruction: Instruction) -> bool:
    """sinf and its kin reduce a large angle in a local array of their own."""
    return any(isinstance(each, Symbol) and each.name.startswith("__cudart") for each in leaves(instruction.operands))
