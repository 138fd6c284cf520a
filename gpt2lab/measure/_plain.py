"""Results to JSON's types, and back again with every type checked."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

_DIGITS = 5  # significant ones: no time or counter ratio repeats more exactly than this


def to_plain(value: Any) -> Any:
    """A dataclass becomes a dict, less the fields that are at their defaults."""
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
        return {field.name: to_plain(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, np.generic):
        return to_plain(value.item())
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{value} cannot be stored")
        return float(f"{value:.{_DIGITS}g}")
    return value


def from_plain(kind: Any, value: Any) -> Any:
    """`value` as the type `kind`, or a TypeError. Keys that a dataclass does not know are left out."""
    container, members = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in members):
        return value
    if container in (UnionType, Union):
        return from_plain(next(member for member in members if member is not NoneType), value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: from_plain(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    if container in (dict, Mapping) and isinstance(value, dict):
        return {key: from_plain(members[1], item) for key, item in value.items()}
    if container in (list, tuple, Sequence) and isinstance(value, list):
        return (list if container is list else tuple)(from_plain(members[0], item) for item in value)
    if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return float(value)
    if kind in (int, str, bool) and type(value) is kind:
        return value
    raise TypeError(f"{value!r:.40} is not a {getattr(kind, '__name__', kind)}")


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
