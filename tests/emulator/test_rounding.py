"""The corners of floating point: directed rounding, flushing, and NaN as an integer."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from gpt2lab.runtime.compiler import compile_kernel
from gpt2lab.runtime.detection import open_device
from gpt2lab.runtime.launch import checked_launch

LETTERS = {"f32": "f", "f64": "d", "s32": "r", "u32": "r", "s64": "l", "u64": "l", "f16": "h", "f16x2": "r"}
TYPES = {"f": ("float", np.float32), "d": ("double", np.float64), "r": ("int", np.int32)}
TYPES |= {"l": ("long long", np.int64), "h": ("short", np.int16)}
EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
EXACT |= {"fma": lambda a, b, c: a * b + c, "rcp": lambda a: 1 / a}


def execute(opcodes, operands, device="emulator"):
    """A row of results for each PTX instruction. All have the same types."""
    kinds = [LETTERS[word] for word in opcodes[0].split(".") if word in LETTERS]
    result, source, count = kinds[0], kinds[-1], len(operands[0])
    places = ", ".join(f"%{number}" for number in range(len(operands) + 1))
    inputs = ", ".join(f'"{source}"(x[{number * count} + i])' for number in range(len(operands)))
    lines = [
        f'asm("{each} {places};" : "={result}"(y[{row * count} + i]) : {inputs});' for row, each in enumerate(opcodes)
    ]
    head = f"__global__ void f({TYPES[result][0]}* y, const {TYPES[source][0]}* x) {{ int i = blockIdx.x;\n"
    device = open_device(device)
    kernel = compile_kernel(head + "\n".join(lines) + "}", "f", device.architecture, "f.cu", {})
    y = device.empty((len(opcodes), count), TYPES[result][1])
    device.prepare(checked_launch(device, kernel, count, 1, [y, device.upload(np.array(operands, TYPES[source][1]))]))()
    return device.download(y)


def operands_for(name, dtype, corners=False):
    """Numbers of very different sizes, so that a sum needs more bits than any wider type has."""
    random, count = np.random.default_rng(0), {"fma": 3, "rcp": 1, "sqrt": 1}.get(name, 2)
    numbers = (random.normal(size=(count, 200)) * 2.0 ** random.integers(-50, 50, (count, 200))).astype(dtype)
    numbers[:, :20] = random.integers(1, 5, (count, 20))
    if name == "fma":
        numbers[2, 20:60] = -numbers[0, 20:60] * numbers[1, 20:60]
    if corners:
        limits = np.finfo(dtype)
        special = [0, -0.0, 1, -1, math.inf, -math.inf, math.nan, limits.max, -limits.max, limits.tiny, limits.tiny / 8]
        numbers = np.hstack([numbers, np.array(np.meshgrid(*[special] * count), dtype).reshape(count, -1)])
    return numbers


@pytest.mark.parametrize("kind", ["f32", "f64"])
@pytest.mark.parametrize("name", EXACT)
def test_each_mode_gives_the_right_neighbour_of_the_exact_result(name, kind):
    operands = operands_for(name, TYPES[LETTERS[kind]][1])
    results = execute([f"{name}.{mode}.{kind}" for mode in ("rm", "rp", "rz", "rn")], operands)
    for numbers, (down, up, towards_zero, nearest) in zip(operands.T.tolist(), results.T, strict=True):
        exact, low, high = EXACT[name](*map(Fraction, numbers)), Fraction(float(down)), Fraction(float(up))
        assert low == exact == high or (low < exact < high and np.nextafter(down, up) == up)
        assert towards_zero == (down if exact > 0 else up)
        assert abs(Fraction(float(nearest)) - exact) == min(exact - low, high - exact)


def test_ftz_flushes_operands_too():
    small, large = [1e-40, -1e-40], [1e30, 1e30]
    assert execute(["mul.ftz.f32", "mul.f32"], [small, large]).astype(bool).tolist() == [[False] * 2, [True] * 2]
    assert execute(["set.gt.ftz.u32.f32", "set.gt.u32.f32"], [small, [0, 0]]).tolist() == [[0, 0], [-1, 0]]
    assert execute(["cvt.rpi.ftz.s32.f32", "cvt.rpi.s32.f32"], [small]).tolist() == [[0, 0], [1, 0]]
    assert execute(["add.ftz.f16", "add.f16"], [[1], [1]]).tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("types", "expected"), [("s32.f32", 0), ("s64.f32", -(2**63)), ("u64.f32", -(2**63)), ("s32.f64", -(2**31))]
)
def test_nan_as_an_integer(types, expected):
    assert execute([f"cvt.rzi.{types}"], [[math.nan]]).item() == expected


@pytest.mark.gpu
def test_the_emulator_and_the_card_agree_to_the_bit():
    cases = []
    for kind, dtype in ("f32", np.float32), ("f64", np.float64):
        modes = ["rm", "rp", "rz", "rn", *(["rn.ftz", "rz.ftz"] if kind == "f32" else [])]
        cases += [
            ([f"{name}.{mode}.{kind}" for mode in modes], operands_for(name, dtype, True)) for name in [*EXACT, "sqrt"]
        ]
        for whole in ("s32", "u32", "s64", "u64"):
            cases.append(([f"cvt.{mode}.{whole}.{kind}" for mode in ("rzi", "rpi")], operands_for("rcp", dtype, True)))
    differences = []
    for opcodes, operands in cases:
        ours, theirs = execute(opcodes, operands), execute(opcodes, operands, "cuda")
        wrong = ~(((ours == theirs) & (np.signbit(ours) == np.signbit(theirs))) | (np.isnan(ours) & np.isnan(theirs)))
        for row, at in np.argwhere(wrong)[:3]:
            differences.append((opcodes[row], operands[:, at].tolist(), ours[row, at].item(), theirs[row, at].item()))
    assert not differences, "\n".join(map(str, differences))
