"""Sizes and conditions given as text, such as "ceil(N / TILE), M". The text is read as arithmetic, and never run."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from numbers import Integral
from typing import Any, cast

from gpt2lab.errors import KernelError, LabError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[tuple[str, int], Callable[..., Any]] = {("ceil", 1): math.ceil, ("min", 2): min, ("max", 2): max}
_LONGEST = 200
_ALLOWED = "whole numbers, sizes, parameters, + - * / // %, ceil(a), min(a, b) and max(a, b)"


def evaluate(text: str, value_of: Callable[[str], Any]) -> tuple[int, ...]:
    """The whole numbers that the formulas between the commas give. A condition gives 0 or 1."""
    try:
        values = [_value(part, value_of) for part in _parse(text, None)]
    except ZeroDivisionError:
        raise KernelError(f"The formula {text!r} divides by zero.") from None
    for value in values:
        if value.denominator != 1:
            raise KernelError(
                f"The formula {text!r} gives {value}, no whole number. Round up with ceil(), or down with //."
            )
    return tuple(map(int, values))


def names_in(text: str, most: int | None = None) -> set[str]:
    """The sizes and parameters that it uses. Raises unless it is from one to `most` formulas."""
    used = {node.id for part in _parse(text, most) for node in ast.walk(part) if isinstance(node, ast.Name)}
    return used - {name for name, _ in _FUNCTIONS}


def _value(node: Any, value_of: Callable[[str], Any]) -> Fraction:
    def inner(each: ast.expr) -> Fraction:
        return _value(each, value_of)

    match node:
        case ast.Constant(value):
            return Fraction(cast(int, value))
        case ast.Name(name):
            if not isinstance(value := value_of(name), Integral):
                raise KernelError(f"A formula uses {name}, which is no whole number at this shape.")
            return Fraction(int(value))
        case ast.BinOp(left, sign, right):
            return Fraction(_OPERATORS[type(sign)](inner(left), inner(right)))
        case ast.Compare(left, [ast.In()], [ast.Tuple(choices)]):
            return Fraction(inner(left) in map(inner, choices))
        case ast.Compare(left, signs, rights):
            pairs = zip(signs, [left, *rights], rights, strict=False)
            return Fraction(all(_COMPARISONS[type(sign)](inner(first), inner(second)) for sign, first, second in pairs))
        case ast.BoolOp(word, parts):
            return Fraction((all if isinstance(word, ast.And) else any)(map(inner, parts)))
        case ast.UnaryOp(_, operand):
            return Fraction(not inner(operand))
    return Fraction(_FUNCTIONS[node.func.id, len(node.args)](*map(inner, node.args)))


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
        raise LabError(f"Cannot read the formula {text[:_LONGEST]!r}. Give {count} of {_ALLOWED}.")
    return parts


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) is int
        case ast.Name(name):
            return name not in dict(_FUNCTIONS.keys())
        case ast.BinOp(left, sign, right):
            return type(sign) in _OPERATORS and _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Compare(left, [ast.In()], [ast.Tuple(choices)]):
            return all(map(_is_arithmetic, [left, *choices]))
        case ast.Compare(left, signs, rights):
            return all(type(sign) in _COMPARISONS for sign in signs) and all(map(_is_arithmetic, [left, *rights]))
        case ast.BoolOp(_, parts):
            return all(map(_is_arithmetic, parts))
        case ast.UnaryOp(ast.Not(), operand):
            return _is_arithmetic(operand)
        case ast.Call(ast.Name(name), arguments, []):
            return (name, len(arguments)) in _FUNCTIONS and all(map(_is_arithmetic, arguments))
    return False
