"""Finds an op's sizes from the shapes of its arrays, and refuses arrays that disagree."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpt2lab.errors import LabError
from gpt2lab.ops.op import ArraySpec

Dimensions = tuple[int, ...]


class _Axis(NamedTuple):
    array: str
    factors: list[str]  # sizes and numbers, whose product is its length
    length: int


def find_sizes(
    specs: Mapping[str, ArraySpec], shapes: Mapping[str, Dimensions], given: Mapping[str, int]
) -> dict[str, int]:
    """Those that are given, and all that follow from the arrays."""
    axes = [axis for name, shape in shapes.items() for axis in _axes(specs[name], shape)]
    axes = [axis for axis in axes if all(map(str.isalnum, axis.factors))]  # a longer formula tells no size
    sizes, origins = dict(given), dict.fromkeys(given, "the call")

    def unknown(axis: _Axis) -> list[str]:
        return [each for each in axis.factors if not each.isdigit() and each not in sizes]

    while axis := min(
        (each for each in axes if len(unknown(each)) < 2), key=lambda each: len(unknown(each)), default=None
    ):
        axes.remove(axis)
        known = {each: sizes[each] for each in axis.factors if each in sizes}
        product = math.prod(int(each) if each.isdigit() else sizes.get(each, 1) for each in axis.factors)
        if axis.length % product or not axis.length or (not unknown(axis) and axis.length != product):
            why = "".join(f", and {origins[size]} has {size}={value}" for size, value in known.items())
            raise LabError(
                f"{axis.array} must be ({specs[axis.array].dimensions}), but its shape is {shapes[axis.array]}{why}."
            )
        for size in unknown(axis):
            sizes[size], origins[size] = axis.length // product, axis.array
    return sizes


def shape_like(
    spec: ArraySpec, plain: Dimensions, specs: Mapping[str, ArraySpec], shapes: Mapping[str, Dimensions]
) -> Dimensions:
    """An output's shape. If an input's first dimension came as several axes, so does the same one of the output."""
    first = spec.dimensions.split(", ")[0]
    for name, shape in shapes.items():
        if specs[name].dimensions.split(", ")[0] == first:
            leading = max(count for count in range(len(shape) + 1) if count <= 1 or _leads(specs[name], shape, count))
            return *shape[:leading], *plain[1:]
    return plain


def _leads(spec: ArraySpec, shape: Dimensions, count: int) -> bool:
    """Whether so many axes of the array are its first dimension."""
    groups = _groups(spec)
    if len(shape) == sum(map(len, groups)):
        return count == len(groups[0])
    return count == len(shape) - len(groups) + 1


def _groups(spec: ArraySpec) -> list[list[str]]:
    return [[each] if "(" in each else each.split(" * ") for each in spec.dimensions.split(", ")]


def _axes(spec: ArraySpec, shape: Dimensions) -> list[_Axis]:
    """An array may have an axis for each dimension, or for each factor, or several for its first dimension alone."""
    first, *others = groups = _groups(spec)
    leading = len(shape) - len(others)
    if len(shape) == sum(map(len, groups)):
        parts, lengths = [[factor] for group in groups for factor in group], shape
    elif leading == len(first):
        parts, lengths = [*([factor] for factor in first), *others], shape
    elif leading == 1 or (leading > 1 and len(first) == 1 and spec.dimensions.count(",") < 2):
        parts, lengths = groups, (math.prod(shape[:leading]), *shape[leading:])
    else:
        raise LabError(f"{spec.name} must be ({spec.dimensions}), but its shape is {shape}.")
    return [_Axis(spec.name, factors, length) for factors, length in zip(parts, lengths, strict=True)]
