"""Sizes given as text, such as "ceil(N / TILE), M". The text is read as arithmetic, and never run."""

import ast
import dataclasses
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from numbers import Integral
from typing import Any, cast

from gpt2lab.errors import KernelError, LabError
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.launch import Extent

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[tuple[str, int], Callable[..., Any]] = {("ceil", 1): math.ceil, ("min", 2): min, ("max", 2): max}
_LONGEST = 200
_ALLOWED = "whole numbers, sizes, parameters, + - * / // %, ceil(a), min(a, b) and max(a, b)"


def evaluate(text: str, value_of: Callable[[str], Any]) -> tuple[int, ...]:
    """The whole numbers that the formulas between the commas give."""
    try:
        values = [_value(part, value_of) for part in _parse(text, None)]
    except ZeroDivisionError:
        raise KernelError(f"The launch shape {text!r} divides by zero.") from None
    for value in values:
        if value.denominator != 1:
            raise KernelError(f"The launch shape {text!r} gives {value}, no whole number. Round up with ceil().")
    return tuple(map(int, values))


def with_formulas(variant: Variant, **formulas: str) -> Variant:
    """A copy with its own `grid`, `block` or `shared_bytes`. Those fit the plain launch, so `fusions` go."""
    return (
        dataclasses.replace(variant, launch=Reshaped(variant.launch, **formulas), fusions=()) if formulas else variant
    )


@dataclass(frozen=True)
class Reshaped:
    """A launch function: that of another variant, with its own grid, block or dynamic shared memory."""

    original: Callable[[Any], None]
    grid: str | None = None
    block: str | None = None
    shared_bytes: str | None = None

    def __post_init__(self) -> None:
        self.names()

    def __call__(self, call: Any) -> None:
        self.original(_ReshapedCall(call, self))

    def names(self) -> set[str]:
        """The sizes and parameters that the formulas use."""
        given = [(self.grid, 3), (self.block, 3), (self.shared_bytes, 1)]
        parts = [part for text, most in given if text is not None for part in _parse(text, most)]
        used = {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}
        return used - {name for name, _ in _FUNCTIONS}


class _ReshapedCall:
    def __init__(self, call: Any, shape: Reshaped) -> None:
        self._call, self._shape, self._launched = call, shape, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def launch(self, kernel: str, grid: Extent, block: Extent, *arguments: Any, **options: Any) -> None:
        if self._launched not in ("", kernel):
            raise KernelError(
                f"One launch shape cannot serve both {self._launched} and {kernel}. Write a launch function instead."
            )
        self._launched = kernel
        if self._shape.grid is not None:
            grid = self._evaluate(self._shape.grid)
        if self._shape.block is not None:
            block = self._evaluate(self._shape.block)
        if self._shape.shared_bytes is not None:
            (options["shared_bytes"],) = self._evaluate(self._shape.shared_bytes)
        self._call.launch(kernel, grid, block, *arguments, **options)

    def _evaluate(self, text: str) -> tuple[int, ...]:
        return evaluate(text, lambda name: getattr(self._call, name, None))


def _value(node: Any, value_of: Callable[[str], Any]) -> Fraction:
    if isinstance(node, ast.Constant):
        return Fraction(cast(int, node.value))
    if isinstance(node, ast.Name):
        if not isinstance(value := value_of(node.id), Integral):
            raise KernelError(f"The launch shape uses {node.id}, which is no whole number at this shape.")
        return Fraction(int(value))
    if isinstance(node, ast.BinOp):
        return Fraction(_OPERATORS[type(node.op)](_value(node.left, value_of), _value(node.right, value_of)))
    return Fraction(_FUNCTIONS[node.func.id, len(node.args)](*(_value(each, value_of) for each in node.args)))


@lru_cache(maxsize=256)
def _parse(text: str, most: int | None) -> list[ast.expr]:
    """The formulas between the commas."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body if len(text) <= _LONGEST else None
    except (SyntaxError, ValueError):
        tree = None
    parts = tree.elts if isinstance(tree, ast.Tuple) else [tree] if tree else []
    if not 1 <= len(parts) <= (most or len(parts)) or not all(map(_is_arithmetic, parts)):
        count = "one formula" if most == 1 else "one to three formulas, between commas,"
        raise LabError(f"Cannot read the launch shape {text[:_LONGEST]!r}. Give {count} of {_ALLOWED}.")
    return parts


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) is int
        case ast.Name(name):
            return name not in dict(_FUNCTIONS.keys())
        case ast.BinOp(left, sign, right):
            return type(sign) in _OPERATORS and _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(ast.Name(name), arguments, []):
            return (name, len(arguments)) in _FUNCTIONS and all(map(_is_arithmetic, arguments))
    return False
