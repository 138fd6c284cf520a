"""CUDA expressions, each against NumPy or Python's own integers."""

import ml_dtypes
import numpy as np
import pytest

COUNT = 256
RANDOM = np.random.default_rng(0)
WORDS = RANDOM.integers(0, 2**32, (3, COUNT), dtype=np.uint32)
WORDS[0, :5] = 0, 1, 2**31, 2**32 - 1, 2**31 - 1
LONGS = RANDOM.integers(0, 2**64, (3, COUNT), dtype=np.uint64)
FLOATS = RANDOM.normal(0, 3, (3, COUNT)).astype(np.float32)
FLOATS[0, :4] = 0.5, 1.5, 2.5, -0.5


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def permuted(a, b, c):
    return sum(((b << 32 | a) >> 8 * (c >> 4 * place & 7) & 255) << 8 * place for place in range(4))


ON_WORDS = {
    "a * b + c": lambda a, b, c: a * b + c,
    "a / (b >> 20 | 1) + a % 77": lambda a, b, c: a // (b >> 20 | 1) + a % 77,
    "int(a) / (int(b) >> 20 | 3)": lambda a, b, c: quotient(signed(a), signed(b) >> 20 | 3),
    "int(a) % 1000": lambda a, b, c: signed(a) - 1000 * quotient(signed(a), 1000),
    "int(a) >> (b & 31)": lambda a, b, c: signed(a) >> (b & 31),
    "min(int(a), int(b)) ^ max(a, c)": lambda a, b, c: min(signed(a), signed(b)) ^ max(a, c),
    "abs(int(a) / 2)": lambda a, b, c: abs(signed(a)) // 2,
    "a < b ? ~a : -c": lambda a, b, c: ~a if a < b else -c,
    "(signed char)a + (unsigned short)b + short(c)": lambda a, b, c: signed(a, 8) + b % 2**16 + signed(c, 16),
    "a >> 7 & 0x3ff": lambda a, b, c: a >> 7 & 0x3FF,
    "int(a << 5) >> 20": lambda a, b, c: signed(a << 5) >> 20,
    "__umulhi(a, b)": lambda a, b, c: a * b >> 32,
    "__mulhi(a, b)": lambda a, b, c: signed(a) * signed(b) >> 32,
    "__mul24(a, b)": lambda a, b, c: signed(a, 24) * signed(b, 24),
    "__popc(a)": lambda a, b, c: a.bit_count(),
    "__clz(a >> (b & 31))": lambda a, b, c: 32 - (a >> (b & 31)).bit_length(),
    "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
    "__brev(a)": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "__byte_perm(a, b, c)": permuted,
    "__funnelshift_l(a, b, c)": lambda a, b, c: (b << 32 | a) << (c & 31) >> 32,
    "__funnelshift_rc(a, b, c & 63)": lambda a, b, c: (b << 32 | a) >> min(c & 63, 32),
    "__usad(a, b, c)": lambda a, b, c: abs(a - b) + c,
    "__dp2a_lo(a, b, c)": lambda a, b, c: c + (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255),
    "__dp2a_hi(a, b, c)": lambda a, b, c: c + (a & 0xFFFF) * (b >> 16 & 255) + (a >> 16) * (b >> 24),
    "__dp4a(a, b, c)": lambda a, b, c: c + sum((a >> shift & 255) * (b >> shift & 255) for shift in (0, 8, 16, 24)),
    'PTX("lop3.b32 %0, %1, %2, %3, 0xE8;")': lambda a, b, c: a & b | a & c | b & c,
    'PTX("bfi.b32 %0, %1, %2, 4, 8;")': lambda a, b, c: b & ~0xFF0 | a << 4 & 0xFF0,
    'PTX("bfind.u32 %0, %1;")': lambda a, b, c: a.bit_length() - 1,
    'PTX("shl.b32 %0, %1, %2;")': lambda a, b, c: a << min(b, 32),
    'PTX("cvt.sat.s16.s32 %0, %1;")': lambda a, b, c: max(-(2**15), min(signed(a), 2**15 - 1)),
}
ON_LONGS = {
    "(a ^ a >> 30) * 0xbf58476d1ce4e5b9ull + b": lambda a, b, c: (a ^ a >> 30) * 0xBF58476D1CE4E5B9 + b,
    "a << 13 | a >> 51": lambda a, b, c: a << 13 | a >> 51,
    "a / (b >> 30) + c % 1000003": lambda a, b, c: a // (b >> 30) + c % 1000003,
    "(long long)a / 7": lambda a, b, c: quotient(signed(a, 64), 7),
    "(long long)int(a) * int(b)": lambda a, b, c: signed(a) * signed(b),
    "__umul64hi(a, b)": lambda a, b, c: a * b >> 64,
    "__mul64hi(a, b)": lambda a, b, c: signed(a, 64) * signed(b, 64) >> 64,
    "__popcll(a) + __clzll(b >> 9)": lambda a, b, c: a.bit_count() + 64 - (b >> 9).bit_length(),
}
ON_FLOATS = {
    "a / b": lambda a, b, c: a / b,
    "fmaf(a, b, c)": lambda a, b, c: a * b + c,
    "fmaxf(a, fminf(b, -fabsf(c)))": lambda a, b, c: np.maximum(a, np.minimum(b, -abs(c))),
    "copysignf(a, b)": lambda a, b, c: np.copysign(a, b),
    "sqrtf(fabsf(a)) + rsqrtf(fabsf(b))": lambda a, b, c: abs(a) ** 0.5 + abs(b) ** -0.5,
    "expf(a * 8)": lambda a, b, c: np.exp(a * 8),
    "__expf(a)": lambda a, b, c: np.exp(a),
    "logf(fabsf(a))": lambda a, b, c: np.log(abs(a)),
    "__log2f(fabsf(a))": lambda a, b, c: np.log2(abs(a)),
    "tanhf(a)": lambda a, b, c: np.tanh(a),
    "sinf(a * 65536)": lambda a, b, c: np.sin(a * 65536),
    "powf(fabsf(a), b)": lambda a, b, c: abs(a) ** b,
    "__saturatef(a)": lambda a, b, c: a.clip(0, 1),
    "rintf(a) + 100 * floorf(b) + 10000 * truncf(c)": lambda a, b, c: (
        np.rint(a) + 100 * np.floor(b) + 1e4 * np.trunc(c)
    ),
    "int(a * 1e9f)": lambda a, b, c: np.trunc(a * 1e9).clip(-(2**31), 2**31 - 1),
    "unsigned(a)": lambda a, b, c: np.trunc(a).clip(0),
    "isnan(sqrtf(a)) + 2 * !(sqrtf(b) < 1)": lambda a, b, c: (a < 0) + 2 * ((b < 0) | (b >= 1)),
    "exp(double(a)) * sqrt(fabs(double(b)))": lambda a, b, c: np.exp(a) * abs(b) ** 0.5,
    "__fadd_ru(1, fabsf(a) * 1e-12f) - 1": lambda a, b, c: np.full_like(a, 2.0**-23),
    "float(__float2half(a))": lambda a, b, c: half(a),
    "float(__float2bfloat16(a))": lambda a, b, c: a.astype(ml_dtypes.bfloat16).astype(float),
    "float(__hfma(half(a), half(b), half(c)))": lambda a, b, c: half(half(a) * half(b) + half(c)),
    "half(a) < half(b)": lambda a, b, c: half(a) < half(b),
    "__high2float(__floats2half2_rn(a, b) * __float2half2_rn(c))": lambda a, b, c: half(half(b) * half(c)),
    "__low2float(__hmax2(__floats2half2_rn(a, b), __float2half2_rn(c)))": lambda a, b, c: half(np.maximum(a, c)),
    "__high2float(__hgt2(__floats2half2_rn(a, b), __float2half2_rn(c)))": lambda a, b, c: half(b) > half(c),
}
HEADERS = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
PTX = '#define PTX(text) [=] { unsigned d; asm(text : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }()\n'


def half(values):
    return values.astype(np.float16).astype(float)


@pytest.fixture(scope="module")
def results(launch):
    """What each expression gave, for every column of its inputs."""
    found = {}
    for prelude, kind, table, inputs in [
        (PTX, "unsigned", ON_WORDS, WORDS),
        ("", "unsigned long long", ON_LONGS, LONGS),
        (HEADERS, "float", ON_FLOATS, FLOATS),
    ]:
        statements = "\n".join(f"out[{row * COUNT} + i] = {text};" for row, text in enumerate(table))
        source = f"""{prelude}KERNEL({kind}* out, const {kind}* in) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          {kind} a = in[i], b = in[{COUNT} + i], c = in[{2 * COUNT} + i];
          {statements}
        }}"""
        out = np.zeros((len(table), COUNT), inputs.dtype)
        launch(source, COUNT // 64, 64, out, inputs)
        found |= dict(zip(table, out, strict=True))
    return found


@pytest.mark.parametrize("text", ON_WORDS)
def test_32_bit_integers(results, text):
    assert results[text].tolist() == [ON_WORDS[text](*column) % 2**32 for column in WORDS.T.tolist()]


@pytest.mark.parametrize("text", ON_LONGS)
def test_64_bit_integers(results, text):
    assert results[text].tolist() == [ON_LONGS[text](*column) % 2**64 for column in LONGS.T.tolist()]


@pytest.mark.parametrize("text", ON_FLOATS)
def test_floats(results, text):
    np.testing.assert_allclose(results[text], ON_FLOATS[text](*FLOATS.astype(float)), rtol=2e-6)
