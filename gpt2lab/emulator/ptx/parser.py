"""Reads PTX text into one flat list of instructions. A call is replaced by the body of its function."""

import math
import re
from collections import ChainMap
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from gpt2lab.emulator.ptx.syntax import (
    TYPES,
    Address,
    Function,
    Instruction,
    Location,
    Operand,
    Register,
    Symbol,
    Variable,
)
from gpt2lab.errors import KernelError, NotEmulatedError

_REGISTERS = 65536  # of a multiprocessor
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.attribute\(\S+\s+)?"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.\w+\s+(?:\d+\s+)?)*(?P<name>[\w$%]+)(?P<extents>(?:\[\d*\])*)(?:\s*=(?P<initial>[^;]*))?"
)
_STATEMENT = re.compile(
    r"\.loc\s(?P<location>[^\n]*)|(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^\s;][^;]*);"
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_CALL = re.compile(r"\s*(?:\(([^)]*)\)\s*,)?\s*([\w$%]+)\s*(?:,\s*\(([^)]*)\))?")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")


@dataclass(frozen=True)
class _Definition:
    is_entry: bool
    parameters: list[Variable]  # the result, if there is one, comes first
    directives: str  # such as .maxntid
    body: str


def parse(ptx: str, entry: str, source_names: Collection[str]) -> Function:
    """Parse the kernel `entry`. Instructions keep only the locations that lie in `source_names`."""
    definitions, outside = _split(_COMMENT.sub(lambda match: match[1] or "", ptx))
    entries = [name for name, definition in definitions.items() if definition.is_entry]
    if entry not in entries:
        raise KernelError(f"The PTX has no kernel named {entry!r}. It has: {', '.join(entries) or 'none'}.")
    files = {}
    for number, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', outside):
        matches = [name for name in source_names if f"/{path}".endswith(f"/{name}") or name == path]
        if matches:
            files[int(number)] = max(matches, key=len)
    parameters = definitions[entry].parameters
    variables = [*map(_variable, _VARIABLE.finditer(outside)), *parameters]
    function = Function(parameters, {variable.name: variable for variable in variables}, [], 0)
    if target := re.search(r"\.target\s+(\w+)", outside):
        function.target = target[1]
    if bound := re.search(r"\.maxntid([\d\s,]+)", definitions[entry].directives):
        function.most_threads = math.prod(map(int, bound[1].split(",")))
        if blocks := re.search(r"\.minnctapersm\s+(\d+)", definitions[entry].directives):
            function.most_registers = _REGISTERS // (function.most_threads * int(blocks[1])) // 8 * 8
    if registers := re.search(r"\.maxnreg\s+(\d+)", definitions[entry].directives):
        function.most_registers = int(registers[1])
    if cluster := re.search(r"\.reqnctapercluster([\d\s,]+)", definitions[entry].directives):
        x, y, z = [*map(int, cluster[1].split(",")), 1, 1][:3]
        function.cluster = x, y, z
    _Body(function, definitions, files, (entry,), ()).read({}, end=Instruction("exit"))
    return function


def _split(ptx: str) -> tuple[dict[str, _Definition], str]:
    """The functions that have a body, and the text between them."""
    definitions, outside, position = {}, [], 0
    while header := _HEADER.search(ptx, position):
        outside.append(ptx[position : header.start()])
        position = header.end()
        kind, result, name, parameters, directives, opening = header.groups("")
        if opening == ";":
            continue
        depth = 1
        for brace in re.compile("[{}]").finditer(ptx, position):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                position = brace.end()
                break
        declared = [_variable(match) for match in _VARIABLE.finditer(f"{result},{parameters}")]
        definitions[name] = _Definition(kind == "entry", declared, directives, ptx[header.end() : position - 1])
    return definitions, "\n".join([*outside, ptx[position:]])


def _variable(match: re.Match[str]) -> Variable:
    dtype = TYPES[match["type"]]
    count = math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match["extents"]))
    initial = b""
    for item in re.findall(r"[^\s{},]+", match["initial"] or ""):
        if not re.fullmatch(r"-?\d\w*", item):
            raise NotEmulatedError(f"The emulator cannot initialise {match['name']} with an address ({item}).")
        number = _number(item)
        as_bytes = (number % 2**64).to_bytes(8, "little") if isinstance(number, int) else number.tobytes()
        initial += as_bytes[: dtype.itemsize]
    alignment = int(match["alignment"] or dtype.itemsize)
    return Variable(match["name"], match["space"], count * dtype.itemsize, alignment, initial)


def _number(text: str) -> int | np.floating:
    if text[:2] in ("0f", "0F"):
        return np.uint32(int(text[2:], 16)).view(np.float32)
    if text[:2] in ("0d", "0D"):
        return np.uint64(int(text[2:], 16)).view(np.float64)
    return np.float64(text) if "." in text else int(text.rstrip("U"), 0)


class _Body:
    """Appends one use of a function's body to the kernel, with registers, labels and variables of its own."""

    def __init__(
        self,
        function: Function,
        definitions: dict[str, _Definition],
        files: dict[int, str],
        stack: tuple[str, ...],
        call_site: tuple[Location, ...],
    ) -> None:
        self.function = function
        self.definitions = definitions
        self.files = files
        self.stack = stack
        self.call_site = call_site
        self.locations = call_site
        self.has_line = False
        self.chains: dict[tuple[int, ...], tuple[Location, ...]] = {}
        self.names: ChainMap[str, Register | Symbol] = ChainMap()
        self.labels: ChainMap[str, Instruction] = ChainMap()
        self.tables: dict[str, list[str]] = {}
        self.branches: list[tuple[Instruction, str, ChainMap[str, Instruction]]] = []

    def read(self, arguments: dict[str, Register | Symbol], end: Instruction) -> None:
        """Append the body and then `end`, to which a return leads."""
        self.names.update(arguments)
        self.labels["return"] = end
        label = ""
        for statement in _STATEMENT.finditer(self.definitions[self.stack[-1]].body):
            text = statement["text"]
            if statement["location"]:
                self._locate(statement["location"])
            elif statement["brace"] == "{":
                self.names, self.labels = self.names.new_child(), self.labels.new_child()
            elif statement["brace"] == "}":
                self.names, self.labels = self.names.parents, self.labels.parents
            elif statement["label"]:
                label = statement["label"]
                self.labels[label] = self._append(Instruction("label"))
            elif text.startswith(".branchtargets"):
                self.tables[label] = re.findall(r"[\w$]+", text)[1:]
            elif text.startswith("."):
                self._declare(text)
            else:
                self._instruction(text)
        self._append(end)
        for branch, target, labels in self.branches:
            branch.targets = [labels[name] for name in self.tables.get(target, [target])]

    def _append(self, instruction: Instruction) -> Instruction:
        instruction.locations, instruction.has_own_line = self.locations, self.has_line
        self.function.instructions.append(instruction)
        return instruction

    def _locate(self, text: str) -> None:
        """Follow `.loc file line column[, function_name name, inlined_at file line column]`."""
        here, *callers = (tuple(map(int, place)) for place in re.findall(r"(?<!\S)(\d+)\s+(\d+)\s+(\d+)", text))
        outer = self.chains.get(callers[0], self._known(callers[0]) + self.call_site) if callers else self.call_site
        self.chains[here] = self._known(here) + outer
        self.locations = self.chains[here] or self.locations
        self.has_line = here[1] > 0

    def _known(self, place: tuple[int, ...]) -> tuple[Location, ...]:
        file, line, _ = place
        return (Location(self.files[file], line),) if file in self.files and line else ()

    def _declare(self, text: str) -> None:
        if registers := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL):
            if registers[1] not in TYPES:
                raise NotEmulatedError(f"The emulator has no registers of type .{registers[1]}. Use a GPU.")
            for stem, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", registers[2]):
                for name in [f"{stem}{number}" for number in range(int(count))] if count else [stem]:
                    self.names[name] = Register(self.function.register_count, TYPES[registers[1]].itemsize)
                    self.function.register_count += 1
        elif match := _VARIABLE.match(text):
            variable = _variable(match)
            name = variable.name
            if variable.space in ("local", "param"):  # the arguments of a call are private to a thread too
                variable = replace(variable, space="local", name=f"{name}.{len(self.function.variables)}")
            self.function.variables[variable.name] = variable
            self.names[name] = Symbol(variable.name)

    def _instruction(self, text: str) -> None:
        match = _INSTRUCTION.match(text)
        if match is None:
            raise NotEmulatedError(f"The emulator cannot read the PTX statement {text!r}.")
        guard = self._operand(match[1]) if match[1] else None
        assert guard is None or isinstance(guard, Register)
        instruction, rest = Instruction(match[2], guard=guard), match[3]
        operands = _OPERAND.findall(re.sub(r"\s", "", rest))
        if instruction.name == "call":
            self._call(rest, guard)
            return
        if instruction.name == "ret":
            instruction, operands = Instruction("bra", guard=guard), ["return"]
        if instruction.name in ("bra", "brx"):
            self.branches.append((instruction, operands.pop(), self.labels))
        instruction.operands = tuple(map(self._operand, operands))
        self._append(instruction)

    def _call(self, text: str, guard: Register | None) -> None:
        match = _CALL.match(text)
        assert match is not None
        result, name, given = match.groups("")
        arguments = [self.names[item] for item in re.findall(r"[\w$%]+", f"{result},{given}")]
        if name not in self.definitions or name in self.stack:
            # The decoder knows a few library functions, and refuses the rest under this name.
            kind = "recursive." if name in self.stack else "indirect." if name.startswith("%") else ""
            self._append(Instruction(f"call.{kind}{name}", tuple(arguments), guard))
            return
        end = Instruction("label")
        if guard:
            self._append(Instruction("bra", guard=replace(guard, negated=not guard.negated), targets=[end]))
        names = [parameter.name for parameter in self.definitions[name].parameters]
        body = _Body(self.function, self.definitions, self.files, (*self.stack, name), self.locations)
        body.read(dict(zip(names, arguments, strict=True)), end)

    def _operand(self, text: str) -> Operand:
        if text[0] == "{" or "|" in text:
            return tuple(map(self._operand, re.findall(r"[^{},|]+", text)))
        if text[0] == "[":
            place, *coordinates = re.findall(r"[^{},]+", text[1:-1])
            base, _, offset = place.partition("+")
            return Address(self._operand(base), int(offset or "0", 0), tuple(map(self._operand, coordinates)))
        if text[0] in "-0123456789":
            return _number(text)
        if text == "_":
            return None
        named = self.names.get(text.lstrip("!"), Symbol(text))
        return replace(named, negated=True) if text[0] == "!" and isinstance(named, Register) else named
