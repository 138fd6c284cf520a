"""What a parsed PTX kernel is made of."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpt2lab.limits import Triple

# A half is kept as its bits, and a pair of them as one word.
TYPES: dict[str, np.dtype] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "bf16"), np.dtype(np.uint16)),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype(np.uint32)),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(np.bool_),
}
_WITHOUT_RESULT = {"bra", "brx", "nanosleep", "call"}


class UnsupportedError(Exception):
    """The emulator lacks an instruction, or this form of it."""


@dataclass(frozen=True)
class Register:
    index: int
    size: int  # bytes
    negated: bool = False


@dataclass(frozen=True)
class Symbol:
    """A variable, which stands for its address, or a special register such as %tid.x."""

    name: str


@dataclass(frozen=True)
class Address:
    base: "Operand"
    offset: int
    coordinates: tuple["Operand", ...] = ()  # of a tile, innermost first, where the base is a tensor map's address


# A tuple is a vector {a, b} or a pair a|b. None is the sink "_".
Operand = Register | Symbol | Address | int | np.floating | tuple["Operand", ...] | None


@dataclass(frozen=True)
class Location:
    file: str
    line: int


@dataclass(frozen=True)
class Variable:
    name: str
    space: str  # "global", "const", "shared", "local" or "param"
    size: int  # bytes; 0 for dynamic shared memory
    alignment: int
    initial: bytes = b""


@dataclass(eq=False)
class Instruction:
    opcode: str  # such as "ld.global.v4.f32"
    operands: tuple[Operand, ...] = ()
    guard: Register | None = None
    locations: tuple[Location, ...] = ()  # its source line, then the lines that it was inlined into
    has_own_line: bool = False  # False where the compiler made one instruction out of several lines
    targets: list["Instruction"] = field(default_factory=list, repr=False)  # where a branch leads
    # Where ptxas merges it with its neighbours: the merged access's offset from this one, and its width.
    # One access of the group carries that; the others have width 0.
    merged: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.name, *self.modifiers = self.opcode.split(".")
        self.types = [word for word in self.modifiers if word in TYPES]
        self._words = frozenset(self.modifiers)

    def has(self, *words: str) -> bool:
        return not self._words.isdisjoint(words)

    def which(self, *words: str) -> str | None:
        """The first of its modifiers that is among `words`."""
        return next((word for word in self.modifiers if word in words), None)

    @property
    def dtype(self) -> np.dtype:
        return TYPES[self.types[-1]]

    @property
    def has_result(self) -> bool:
        if self.name in ("bar", "barrier"):
            return self.has("red")
        return bool(self.operands) and self.name not in _WITHOUT_RESULT and not isinstance(self.operands[0], Address)

    @property
    def is_counted_barrier(self) -> bool:
        """Whether it is a `bar.sync number, threads` or a `bar.arrive`, at which only some of a block's warps meet."""
        return self.name in ("bar", "barrier") and self.has("sync", "arrive") and len(self.operands) == 2

    @property
    def is_block_barrier(self) -> bool:
        """Whether it is a __syncthreads, or one of its votes."""
        is_barrier = self.name in ("bar", "barrier") and self.has("sync", "red")
        return is_barrier and not self.has("warp") and not self.is_counted_barrier

    @cached_property
    def written(self) -> list[Register]:
        return [leaf for leaf in leaves(self.operands[: self.has_result]) if isinstance(leaf, Register)]

    @cached_property
    def read(self) -> list[Register]:
        inputs = self.operands[self.has_result and self.name != "wgmma" :]  # a wgmma adds to its result
        return [leaf for leaf in leaves((self.guard, inputs)) if isinstance(leaf, Register)]


@dataclass
class Function:
    """A kernel with every call inlined."""

    parameters: list[Variable]
    variables: dict[str, Variable]  # all that it can name, in the order of their declarations
    instructions: list[Instruction]
    register_count: int
    most_threads: int | None = None  # of a block, from __launch_bounds__
    most_registers: int | None = None  # of a thread, where its bounds settle that
    cluster: Triple = (1, 1, 1)  # its blocks, from __cluster_dims__
    target: str = "sm_80"  # what it was compiled for


def leaves(operand: Operand) -> list[Operand]:
    """The registers, symbols and numbers in an operand, in order."""
    if isinstance(operand, tuple):
        return [leaf for item in operand for leaf in ((item,) if type(item) is Register else leaves(item))]
    return [operand.base, *operand.coordinates] if isinstance(operand, Address) else [operand]


def line_of(source: str, number: int) -> str:
    """Counted from 1, as locations are. It is empty if the source has no such line."""
    return "".join(source.split("\n")[number - 1 : number])
