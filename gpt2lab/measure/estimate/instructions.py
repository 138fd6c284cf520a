"""What each PTX instruction becomes on a multiprocessor: how many machine instructions, and which units run them."""

import math
import re
from typing import NamedTuple

from gpt2lab.emulator.ptx.syntax import Instruction, Register, leaves
from gpt2lab.emulator.sampling.slicing import is_access

ARITHMETIC_LATENCY = 4.5  # cycles until a dependent instruction can start
SLOW_LATENCY = 18  # the same for the special function unit and for doubles
TENSOR_LATENCY = 30


class Cost(NamedTuple):
    """For one warp. `issue` counts all its machine instructions, and the next four those of one unit each."""

    issue: float = 1
    float32: float = 0
    logic: float = 0  # bits, comparisons and selections. An integer sum or product runs on whichever unit is free
    special: float = 0  # exponentials, reciprocals, roots and most conversions
    float64: float = 0
    mma_flops: float = 0
    wgmma_flops: float = 0
    latency: float = ARITHMETIC_LATENCY


_FREE = Cost(0, latency=0)
_SPECIAL = Cost(special=1, latency=SLOW_LATENCY)
_FOLDED = ("label", "mov", "cvta", "createpolicy")  # ptxas makes them part of the instruction that uses the value
_FLOAT_SUMS = ("add", "sub", "mul", "fma", "mad")
_APPROXIMATIONS = ("ex2", "lg2", "sin", "cos", "tanh", "rcp", "rsqrt", "sqrt")
_LOGIC = ("and", "or", "xor", "not", "shr", "shf", "lop3", "prmt", "bfe", "bfi", "setp", "set", "selp", "min", "max")
_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")


def cost_of(instruction: Instruction) -> Cost:
    """What an access asks of memory is not here: it depends on the addresses."""
    name, kind = instruction.name, instruction.types[-1] if instruction.types else ""
    if name in _FOLDED or instruction.has("param") or _is_operand(instruction):
        return _FREE
    if is_access(instruction):
        return _FREE if instruction.merged == (0, 0) else Cost()
    if name in ("mma", "wmma") or instruction.has("mma_async"):
        return _product(instruction)
    if name == "cvt":
        return _conversion(instruction)
    if name in ("neg", "abs") and "f" in kind:
        return _FREE
    if kind == "f64":
        return _double(name)
    if "f" in kind:
        return _float(instruction)
    return _integer(instruction, words=2 if kind.endswith("64") else 1)


def _is_operand(instruction: Instruction) -> bool:
    """A constant at a fixed address needs no load."""
    is_constant = instruction.name == "ld" and instruction.has("const")
    return is_constant and not isinstance(leaves(instruction.operands[1])[0], Register)


def _product(instruction: Instruction) -> Cost:
    shape = _SHAPE.search(instruction.opcode)
    flops = 2.0 * math.prod(map(int, shape.groups())) if shape else 0
    flops *= 2 if instruction.has("tf32") else 1 / 2 if instruction.has("s8", "u8", "e4m3", "e5m2") else 1
    if instruction.name == "wgmma":
        return Cost(wgmma_flops=flops / 4, latency=0)  # the four warps of a group share it
    flops *= 2 if instruction.name == "wmma" and instruction.has("tf32") else 1  # it becomes the shallowest mma
    return Cost(max(1, flops / 4096), mma_flops=flops, latency=TENSOR_LATENCY)


def _conversion(instruction: Instruction) -> Cost:
    target, source = instruction.types[0], instruction.types[-1]
    if "f64" in (target, source):
        return Cost(special=1, float64=1, latency=SLOW_LATENCY)
    if "f" not in target + source:
        return Cost(logic=1) if source[0] == "s" else _FREE
    if "f16" in source:
        return Cost(float32=1)
    if target == "tf32":
        return Cost(4, logic=3)
    return Cost(logic=1) if "f16" in target or source == "s32" else _SPECIAL


def _double(name: str) -> Cost:
    if name in ("div", "sqrt", "rcp", "rsqrt"):  # a first guess, and steps of Newton's method
        return Cost(18, special=1, float64=9, latency=10 * SLOW_LATENCY)
    return Cost(2, logic=2) if name == "selp" else Cost(float64=1, latency=SLOW_LATENCY / 2)


def _float(instruction: Instruction) -> Cost:
    if instruction.name in _FLOAT_SUMS:
        return Cost(float32=1)
    if instruction.name not in ("div", *_APPROXIMATIONS):
        return Cost(logic=1)
    if not instruction.has("approx", "full"):  # rounded exactly, and with a branch for odd operands
        return Cost(11, float32=5, logic=1, special=1, latency=3 * SLOW_LATENCY)
    scaling = 0 if instruction.has("ftz") or instruction.name == "tanh" else 3  # for subnormal numbers
    return Cost(1 + scaling, float32=scaling * 2 / 3, logic=scaling / 3, special=1, latency=SLOW_LATENCY + 3 * scaling)


def _integer(instruction: Instruction, words: int) -> Cost:
    name = instruction.name
    if name in ("div", "rem"):  # there is no divider: a float's reciprocal is corrected
        if isinstance(instruction.operands[2], int):
            return Cost(4 * words**2, logic=2 * words, latency=4 * words * ARITHMETIC_LATENCY)
        return Cost(20 * words**2, logic=8 * words**2, special=3, latency=6 * words * SLOW_LATENCY)
    if name in ("popc", "clz", "brev", "bfind"):
        return _SPECIAL
    if name in _LOGIC:
        return Cost(words, logic=words)
    if instruction.has("wide") or (name == "shl" and words == 2):  # it becomes a part of the sum that follows
        return _FREE if name != "mad" else Cost()
    return Cost(3 if name in ("mul", "mad") and words == 2 else words)
