"""What a kernel file says of itself after its first line: its launches, its scratch memory and its limits."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpt2lab.errors import KernelError, LabError
from gpt2lab.ops.formulas import evaluate, names_in
from gpt2lab.ops.variant import PRECISIONS
from gpt2lab.runtime.kernel_names import kernels_in, name_of, plain_name, split_at_commas

MARK = "// gpt2lab:"
C_TYPES = {"uint8": "unsigned char", "int32": "int", "uint32": "unsigned", "uint64": "uint64_t"}
C_TYPES |= {each.activations.name: each.c_type for each in PRECISIONS.values()}
EXAMPLES = {
    "set": "set TILE = 32, 16, 8",
    "define": "define HEAD_SIZE = D",
    "needs": "needs D % 2 == 0 and D <= 128",
    "scratch": "scratch float partials[SPLITS][M][N]",
    "launch": "launch multiply<<<(ceil(N / 32), M), 32>>>(y, x, w, M, N, K)",
    "fuses": "fuses gelu residual",
}
# In a formula, // divides where an operand follows it, and no further word follows that.
_COMMENT = re.compile(r"\s//(?!\s*(?:\(|\w+\b(?!\s+(?!(?:and|or|not|in)\b)\w))).*")
_DTYPES = {"Real": "Real", **{c_type: dtype for dtype, c_type in C_TYPES.items()}}
_PATTERNS = {
    "set": r"([A-Za-z]\w*)\s*=\s*([0-9]{1,9}(?:\s*,\s*[0-9]{1,9})*)",
    "define": r"([A-Za-z]\w*)\s*=(.+)",
    "needs": r"(.+)",
    "scratch": rf"(zeroed\s+)?({'|'.join(_DTYPES)})\s+(\w+)\s*\[(.+)\]",
    "launch": r"([\w:]+(?:<[^<>]*>)?)\s*<<<(.+)>>>\s*(?:\((.*)\))?",
    "fuses": r"(\w+(?:[\s,]+\w+)*)",
}


class Scratch(NamedTuple):
    name: str
    dtype: str  # a NumPy name, or "Real"
    dimensions: str
    zeroed: bool


class DeclaredLaunch(NamedTuple):
    kernel: str
    grid: str
    block: str
    shared_bytes: str
    arguments: tuple[str, ...]  # each a name or a formula


@dataclass(frozen=True)
class Launches:
    """A launch function that a file has declared."""

    launches: tuple[DeclaredLaunch, ...]
    scratch: tuple[Scratch, ...]
    defines: tuple[tuple[str, str], ...]

    def __call__(self, call: Any) -> None:
        named: dict[str, Any] = {}

        def value_of(name: str) -> Any:
            return named[name] if name in named else call.value_of(name)

        for name, formula in self.defines:
            (named[name],) = evaluate(formula, value_of)
        defines = dict(named)
        for name, dtype, dimensions, zeroed in self.scratch:
            if min(shape := evaluate(dimensions, value_of)) < 1:
                raise KernelError(f"The scratch memory {name} would have the shape {shape}.")
            stored = PRECISIONS[call.precision].activations if dtype == "Real" else dtype
            named[name] = call.scratch(name, shape, stored, zeroed=zeroed)
        for kernel, grid, block, shared_bytes, arguments in self.launches:
            values = [value_of(each) if each.isidentifier() else evaluate(each, value_of)[0] for each in arguments]
            sizes, (shared,) = (evaluate(grid, value_of), evaluate(block, value_of)), evaluate(shared_bytes, value_of)
            call.launch(kernel, *sizes, *values, shared_bytes=shared, defines=defines)


@dataclass
class Contract:
    """It is filled a line at a time."""

    source: str
    parameters: dict[str, tuple[int, ...]] = field(default_factory=dict)
    defines: dict[str, str] = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)
    launches: list[DeclaredLaunch] = field(default_factory=list)
    fuses: list[str] | None = None

    def read(self, line: str) -> None:
        word, rest = [*line.split(maxsplit=1), "", ""][:2]
        if word not in _PATTERNS:
            raise LabError(f"{word!r} starts no line that the lab knows. Start with one of: {', '.join(_PATTERNS)}.")
        rest = _COMMENT.sub("", rest)
        readings = (each.strip().removesuffix(";") for each in (rest, rest.rpartition(" //")[0]))
        if not (match := next(filter(None, (re.fullmatch(_PATTERNS[word], each) for each in readings)), None)):
            types = f" The types are: {', '.join(_DTYPES)}." if word == "scratch" else ""
            raise LabError(f"Cannot read `{line.strip()}`. Write it like `{EXAMPLES[word]}`.{types}")
        if word == "set":
            self.parameters[match[1]] = tuple(dict.fromkeys(int(value) for value in match[2].split(",")))
        elif word == "define":
            self.defines[match[1]] = match[2].strip()
        elif word == "needs":
            self.needs.append(match[1].replace("&&", " and ").replace("||", " or "))
        elif word == "scratch":
            self.scratch.append(
                Scratch(match[3], _DTYPES[match[2]], re.sub(r"\]\s*\[", ", ", match[4]), bool(match[1]))
            )
        elif word == "launch":
            self.launches.append(self._launch(*match.groups()))
        else:
            self.fuses = [*(self.fuses or []), *re.findall(r"\w+", match[1])]

    def launch_function(self, arrays: Collection[str], numbers: Collection[str]) -> Launches:
        """Raises if a line uses a name that is none of these, nor the file's own."""
        numbers = [*numbers, *self.defines]
        arrays = [*arrays, *(each.name for each in self.scratch)]
        if twice := [name for name in [*arrays, *numbers] if [*arrays, *numbers].count(name) > 1]:
            raise LabError(f"{twice[0]} names two things. Give your own another name.")
        formulas = [(text, 1) for text in self.defines.values()] + [(each.dimensions, 9) for each in self.scratch]
        for each in self.launches:
            formulas += [(each.grid, 3), (each.block, 3), (each.shared_bytes, 1)]
            formulas += [(text, 1) for text in each.arguments if not text.isidentifier()]
            if unknown := [name for name in each.arguments if name.isidentifier() and name not in [*arrays, *numbers]]:
                raise LabError(
                    f"{each.kernel} takes {unknown[0]}, and the lab has nothing of that name. Call it one of: "
                    f"{', '.join([*arrays, *numbers])}. Or list what to pass after the >>> of its launch line."
                )
        for text, most in formulas:
            check_names(names_in(text, most), numbers)
        return Launches(tuple(self.launches), tuple(self.scratch), tuple(self.defines.items()))

    def _launch(self, kernel: str, extents: str, listed: str | None) -> DeclaredLaunch:
        """With no list of arguments, the kernel's parameters name them."""
        sizes = [each.removeprefix("dim3") for each in split_at_commas(extents)]
        if len(sizes) not in (2, 3):
            raise LabError(
                f"Between <<< and >>>, give {kernel} a grid, a block and, if it has any, the bytes of dynamic shared "
                f"memory. Put a grid or a block of several sizes in brackets, as in `{EXAMPLES['launch']}`."
            )
        if listed is not None:
            arguments = split_at_commas(listed)
        elif declared := kernels_in(self.source).get(plain_name(kernel)):
            arguments = tuple(map(name_of, declared.parameters))
        else:
            others = ", ".join(kernels_in(self.source)) or "none"
            raise LabError(f"A launch line names {kernel}, and the file's kernels are: {others}.")
        return DeclaredLaunch(kernel, sizes[0], sizes[1], [*sizes, "0"][2], arguments)


def check_names(used: set[str], known: Collection[str]) -> None:
    if unknown := sorted(used - set(known)):
        raise LabError(f"A formula uses {unknown[0]}. It may use: {', '.join(known)}; --set adds a parameter.")
