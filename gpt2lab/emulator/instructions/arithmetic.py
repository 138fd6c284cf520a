"""Arithmetic, comparisons and conversions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, elementwise, reader
from gpt2lab.emulator.instructions.floats import (
    NARROW,
    directed,
    flushed,
    fused_multiply_add,
    halves,
    narrow,
    on_narrow,
    packed,
    rounded,
    saturated,
    widen,
)
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, UnsupportedError, leaves

decoders = Decoders()
_Function = Callable[..., Any]
_PREDICATE = TYPES["pred"]

_ON_FLOATS: dict[str, _Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused_multiply_add,
    "mad": fused_multiply_add,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_ON_INTEGERS: dict[str, _Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b,  # C rounds towards zero
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
}
_ORDERED: dict[str, _Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_COMPARISONS: dict[str, _Function] = {
    **_ORDERED,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    # These are also true where an operand is NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_LOGIC: dict[str, _Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_TO_WHOLE: dict[str, _Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_FLOAT_TESTS: dict[str, _Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
}


def _then(first: _Function, second: _Function) -> _Function:
    return lambda *operands: second(first(*operands))


@decoders.register(" ".join(_ON_FLOATS | _ON_INTEGERS), "rn rz rm rp ftz sat relu NaN approx full lo hi wide cc")
def _arithmetic(instruction: Instruction) -> Action:
    if instruction.has("cc"):
        return _with_carry(instruction)
    if instruction.dtype.kind == "f" or instruction.types[-1] in NARROW:
        return elementwise(instruction, float_function(instruction))
    dtype = instruction.dtype
    if instruction.name not in _ON_INTEGERS or instruction.has("sat", "relu"):
        raise UnsupportedError
    if instruction.has("hi"):
        return elementwise(instruction, lambda a, b, c=0: _high_half(a, b) + c)
    if instruction.has("wide"):
        wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        function = _ON_INTEGERS[instruction.name]
        return elementwise(instruction, lambda a, *others: function(a.astype(wide), *others), [dtype, dtype, wide])
    return elementwise(instruction, _ON_INTEGERS[instruction.name])


@decoders.register("addc subc madc", "lo hi cc")
def _with_carry(instruction: Instruction) -> Action:
    """A limb of a sum that is wider than a register, as in the sine of a double."""
    result, *operands = instruction.operands
    readers, limb = [reader(each, instruction.dtype) for each in operands], f"u{instruction.dtype.itemsize}"
    subtracts, takes_carry = instruction.name.startswith("sub"), instruction.name.endswith("c")
    multiply = _high_half if instruction.has("hi") else np.multiply

    def run(batch: Batch) -> None:
        *firsts, last = (read(batch) for read in readers)
        a, b = (multiply(*firsts) if len(firsts) == 2 else firsts[0]).astype(limb), last.astype(limb)
        carry = batch.carry & takes_carry
        total = a - b - carry if subtracts else a + b + carry
        if instruction.has("cc"):
            batch.carry = np.where(total == a, carry, total > a if subtracts else total < a)
        batch.write(result, total)

    return run


def float_function(instruction: Instruction) -> _Function:
    """An approximate instruction, such as ex2.approx, is computed to full precision."""
    name, kind, dtype = instruction.name, instruction.types[-1], instruction.dtype
    exact = _ON_FLOATS[name]
    if instruction.has("NaN"):
        exact = np.minimum if name == "min" else np.maximum
    function = exact
    if mode := instruction.which("rz", "rm", "rp"):
        function = directed(name, exact, mode)
    elif exact is fused_multiply_add and kind not in NARROW:
        function = _then(exact, lambda value: value.astype(dtype))
    function = _with_clamps(instruction, function)
    function = on_narrow(function, kind) if kind in NARROW else function
    return _flushing(instruction, function, kind, kind)


def _flushing(instruction: Instruction, function: _Function, source: str | None, target: str | None) -> _Function:
    """With .ftz, subnormal operands of the type `source` count as zero, and so does such a result of type `target`."""
    if not instruction.has("ftz"):
        return function

    def flushing(*operands: np.ndarray) -> np.ndarray:
        result = function(*(flushed(each, source) if source else each for each in operands))
        return flushed(result, target) if target else result

    return flushing


def _with_clamps(instruction: Instruction, function: _Function) -> _Function:
    if instruction.has("sat"):
        function = _then(function, saturated)
    if instruction.has("relu"):
        function = _then(function, lambda value: np.maximum(value, 0))
    return function


def _high_half(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The upper half of the double-length product."""
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = (np.divmod(value.view(np.uint64), 1 << 32) for value in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = (a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


def _comparison(instruction: Instruction) -> _Function:
    """Compares two operands and, if the instruction has a third, combines the outcome with it."""
    compare, kind = _COMPARISONS[instruction.modifiers[0]], instruction.types[-1]
    logic = instruction.which(*_LOGIC)

    def function(a: np.ndarray, b: np.ndarray, other: np.ndarray | None = None, negate: bool = False) -> np.ndarray:
        if instruction.has("ftz"):
            a, b = flushed(a, kind.removesuffix("x2")), flushed(b, kind.removesuffix("x2"))
        if kind in NARROW:
            a, b = widen(a, kind.removesuffix("x2")), widen(b, kind.removesuffix("x2"))
        outcome = ~compare(a, b) if negate else compare(a, b)
        return _LOGIC[logic](outcome, other) if logic else outcome

    return function


@decoders.register("setp", " ".join([*_COMPARISONS, *_LOGIC, "ftz"]))
def _set_predicate(instruction: Instruction) -> Action:
    compare, dtypes = _comparison(instruction), [instruction.dtype, instruction.dtype, _PREDICATE]
    if not isinstance(instruction.operands[0], tuple):
        return elementwise(instruction, compare, dtypes)
    readers = list(map(reader, instruction.operands[1:], dtypes))
    results = leaves(instruction.operands[0])

    def set_both(batch: Batch) -> None:
        a, b, *other = (read(batch) for read in readers)
        for index, result in enumerate(results):
            if instruction.types[-1].endswith("x2"):
                batch.write(result, compare(halves(a)[..., index], halves(b)[..., index], *other))
            else:
                batch.write(result, compare(a, b, *other, negate=index == 1))

    return set_both


@decoders.register("set", " ".join([*_COMPARISONS, *_LOGIC, "ftz"]))
def _set(instruction: Instruction) -> Action:
    compare, (result, source) = _comparison(instruction), instruction.types
    one = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}.get(result.removesuffix("x2"), -1)
    size = 2 if source.endswith("x2") else TYPES[result].itemsize
    true = np.array(one).astype(f"u{size}")

    def function(a: np.ndarray, b: np.ndarray, *other: np.ndarray) -> np.ndarray:
        if source.endswith("x2"):
            return packed(*(true * compare(halves(a)[..., index], halves(b)[..., index], *other) for index in (0, 1)))
        return true * compare(a, b, *other)

    return elementwise(instruction, function, [instruction.dtype, instruction.dtype, _PREDICATE])


@decoders.register("selp")
def _select(instruction: Instruction) -> Action:
    def select(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
        if condition.size == 1:
            return a if condition else b
        return np.where(condition, a, b)

    return elementwise(instruction, select, [instruction.dtype, instruction.dtype, _PREDICATE])


@decoders.register("testp", " ".join(_FLOAT_TESTS))
def _test(instruction: Instruction) -> Action:
    return elementwise(instruction, _FLOAT_TESTS[instruction.modifiers[0]])


@decoders.register("cvt", " ".join([*_TO_WHOLE, "rn rna rz rm rp ftz sat relu"]))
def _convert(instruction: Instruction) -> Action:
    if len(instruction.types) != 2:
        raise UnsupportedError
    target, source = (kind if kind == "f32" else None for kind in instruction.types)  # .ftz concerns floats alone
    return elementwise(instruction, _flushing(instruction, _conversion(instruction), source, target))


def _conversion(instruction: Instruction) -> _Function:
    target, source = instruction.types
    dtype, mode = TYPES[target], instruction.which("rna", "rz", "rm", "rp")
    function: _Function = (lambda bits: widen(bits, source)) if source in NARROW else (lambda value: value)
    if whole := instruction.which(*_TO_WHOLE):
        function = _then(function, _TO_WHOLE[whole])
    if target[0] in "su":
        if whole or instruction.has("sat"):
            return _then(function, lambda value: _clamped(value, dtype))
        return lambda value: value.astype(dtype)
    if mode and source[0] in "su":
        function = _then(function, lambda value: value.astype(np.longdouble))
    function = _with_clamps(instruction, function)
    if dtype.kind == "f":
        return _then(function, lambda value: rounded(value, dtype, mode))
    to_bits = _then(function, lambda value: narrow(value, target.removesuffix("x2"), mode))
    if target.endswith("x2"):
        return lambda high, low: packed(to_bits(low), to_bits(high))
    return to_bits


def _clamped(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whole numbers as an integer type. What does not fit becomes the nearest that does.

    NaN becomes 0. But where either type has 64 bits, it becomes the number with only its top bit set.
    """
    limits = np.iinfo(dtype)
    if value.dtype.kind != "f":
        own = np.iinfo(value.dtype)
        return value.clip(max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)
    of_nan = (limits.min or limits.max // 2 + 1) if 8 in (value.itemsize, dtype.itemsize) else 0
    inside = np.where(np.isnan(value), dtype.type(of_nan), np.maximum(value, limits.min).astype(dtype))
    return np.where(value >= float(limits.max), dtype.type(limits.max), inside)
