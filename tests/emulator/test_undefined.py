"""Undefined values are reported where they do harm, and only there. And what a GPU refuses is refused."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.emulator.faults import KernelFaultError

PRELUDE = """#include <cuda_fp16.h>
#include <mma.h>
using namespace nvcuda::wmma;
KERNEL(float* y, const float* x, int n) {
  __shared__ __align__(32) float a[256], b[256];
  __shared__ __align__(32) half h[256], g[256];
  int t = threadIdx.x;
  y += 64 * blockIdx.x;
  if (t < 32 * n) a[t] = x[t];
  __syncthreads();
"""
MULTIPLY = """for (int i = t; i < 256; i += 64) { g[i] = x[1]; if (i < 128 * n) h[i] = x[2]; } __syncthreads();
  fragment<matrix_a, 16, 16, 16, half, row_major> A; fragment<matrix_b, 16, 16, 16, half, col_major> B;
  fragment<accumulator, 16, 16, 16, float> C; fill_fragment(C, 0);
  if (t < 32) { load_matrix_sync(A, h, 16); load_matrix_sync(B, g, 16); mma_sync(C, A, B, C);
  store_matrix_sync(b, C, 16, mem_row_major); } __syncthreads();"""
VALID = "\n__syncthreads(); if (t < 32 * n) y[t] = b[31 - t];"
HALF_A_PAIR = "h[2 * t] = x[t]; __syncthreads(); half2 pair = __hmul2(((half2*)h)[63 - t], __float2half2_rn(x[1]));"


@pytest.fixture
def run(launch):
    """Runs statements in two blocks of 64 threads. x counts from 0, n is 1, and only a[0] to a[31] are written."""

    def run(statements):
        y = np.zeros(128, np.float32)
        launch(f"{PRELUDE}{statements}\n}}", 2, 64, y, np.arange(256, dtype=np.float32), np.int32(1))
        return y

    return run


FAULTS = {
    "shared memory under fmaxf": ("shared array a", "y[t] = fmaxf(a[t], 0);"),
    "in one block alone": ("block (1,", "y[t] = fmaxf(a[t % 32 + blockIdx.x], 0);"),
    "by way of other shared memory": ("shared array a", "b[t] = fmaxf(a[t], 0); __syncthreads(); y[t] = b[63 - t];"),
    "by way of a shuffle": ("shared array a", "float v = __shfl_sync(~0u, a[t % 32 + n], 31); y[t] = fminf(v, 0);"),
    "by way of a vote": ("shared array a", "y[t] = __syncthreads_count(a[t] > 0);"),
    "by way of tensor cores": ("shared array h", MULTIPLY + "y[t] = fmaxf(b[128 + t], 0);"),
    "the other half of a pair": ("shared array h", HALF_A_PAIR + "y[t] = fmaxf(__high2float(pair), 0);"),
    "a shared sum that nobody cleared": ("shared array b", "atomicAdd(b, 1); __syncthreads(); y[t] = fmaxf(*b, 0);"),
    "into a global atomic": ("global array", "atomicAdd(y, fmaxf(a[t], 0));"),
    "local memory": ("local array", "float own[9]; own[n] = 1; y[t] = fmaxf(own[t % 9], 0);"),
    "a sum never set": ("never set", "float sum; for (int i = 0; i < 9 * n; ++i) sum += x[i]; y[t] = sum;"),
    "set on one path": ("never set", "float v; if (t < 9 * n) v = x[t]; y[t] = v;"),
    "a lane that has returned": ("shuffle", "if (t % 32 > 9 * n) return; y[t] = __shfl_down_sync(~0u, x[t], 1);"),
    "a lane outside the mask": ("shuffle", "y[t] = __shfl_xor_sync(t & 16 ? 0xffff0000 : 0xffff, x[t], 16);"),
    "a division by zero": ("division by zero", "y[t] = 5 / (t - n);"),
    "a remainder by zero": ("division by zero", "y[t] = 5u % (t * n);"),
    "an address": ("an address", "y[t] = x[((int*)a)[t] & 7];"),
    "a branch": ("branches", "if (a[t] > 0) y[t] = 1;"),
    "a loop that only computes": ("branches", "float v = a[t];\nwhile (fabsf(v) > 1) v /= 3;\nb[t] = v;" + VALID),
    "a branch around a library function": ("branches", "b[t] = 0;\nif (a[t] > 0) b[t] = powf(a[t], x[3]);" + VALID),
    "a library function's result": ("shared array a", "y[t] = fmaxf(powf(a[t], x[3]), 0);"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_undefined_value_that_does_harm_is_named_with_its_origin(run, name):
    words, statements = FAULTS[name]
    with pytest.raises(KernelFaultError) as caught:
        run(statements)
    assert caught.value.kind == "undefined value" and words in str(caught.value)


T = np.arange(64)
HARMLESS = {
    "selected away": ("float v = *(volatile float*)&a[t]; y[t] = t < 32 * n ? v : 0;", T * (T < 32)),
    "never stored": ("float v = 2 * *(volatile float*)&a[t]; if (t < 32 * n) y[t] = v;", 2 * T * (T < 32)),
    "masked away": ("y[t] = ((volatile int*)a)[t] & n - 1;", 0 * T),
    "overwritten": ("b[t] = a[t]; __syncthreads(); b[63 - t] = n; __syncthreads(); y[t] = b[t];", 1 + 0 * T),
    "exchanged": ("atomicExch(b + t, n); __syncthreads(); y[t] = b[63 - t];", 1 + 0 * T),
    "part of a vector": (
        "b[4 * t] = n; __syncthreads(); volatile float4 v = ((float4*)b)[63 - t]; y[t] = v.x;",
        1 + 0 * T,
    ),
    "half of a pair": (HALF_A_PAIR + "y[t] = __low2float(pair);", 63 - T),
    "other rows of a product": (MULTIPLY + "y[t] = b[t];", 32 + 0 * T),
    "lanes that a reduction ignores": (
        "float v = x[t]; if (t < 16 * n) {"
        "for (int d = 8; d; d /= 2) v += __shfl_down_sync(0xffff, v, d); if (!t) *y = v; }",
        120 * (T == 0),
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_undefined_value_is_legal(run, name):
    statements, expected = HARMLESS[name]
    np.testing.assert_array_equal(run(statements)[:64], expected)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            "tanhf(v) + expf(-v) + logf(v) + sqrtf(v) + 1 / v",
            lambda v: np.tanh(v) + np.exp(-v) + np.log(v) + v**0.5 + 1 / v,
        ),
        ("powf(v, x[3]) + fmodf(v, x[3])", lambda v: v**3 + v % 3),
        ("sinf(v) + erfcf(v + 9) + pow(double(v), 1.5)", lambda v: np.sin(v) + v**1.5),
        ("(long long)v / (n + 2ll)", lambda v: v // 3),
    ],
)
def test_a_library_function_may_branch_on_an_undefined_value_whose_result_is_dropped(run, call, expected):
    y = run(f"float v = a[t] + 1;\nb[t] = {call};{VALID}")
    np.testing.assert_allclose(y[:32], expected(32.0 - np.arange(32)), rtol=1e-5)


STRUCTS = """struct alignas(8) Best { float value; short index; };
__global__ void keep(Best* y, float* plain, int n) {
  __shared__ Best found[32];
  int t = threadIdx.x;
  found[t].value = t, found[t].index = n;
  __syncthreads();
  STATEMENTS
}"""


def keep(statements):
    arrays = np.zeros(64, np.float32), np.zeros(64, np.float32)
    gpt2lab.emulate(STRUCTS.replace("STATEMENTS", statements), "keep", 1, 32, [*arrays, 1])
    return sum(arrays)[::2]


@pytest.mark.parametrize("target", ["y", "((Best*)plain)", "reinterpret_cast<Best*>(plain)"])
def test_a_struct_is_copied_with_its_padding(target):
    np.testing.assert_array_equal(keep(f"{target}[t] = found[31 - t];"), np.arange(32)[::-1])


@pytest.mark.parametrize(
    "statements",
    [
        "((float2*)plain)[t] = ((float2*)found)[31 - t];",
        "y[t].value = fmaxf(((float*)found)[t], 0);",
        "y[t] = found[31 - t]; __syncthreads(); plain[t] = ((float*)y)[t];",
    ],
    ids=["to an array of floats", "computed with", "read back"],
)
def test_padding_is_undefined_all_the_same(statements):
    with pytest.raises(KernelFaultError, match="Undefined value"):
        keep(statements)


def run_own(statements, first_lines=""):
    y, source = np.zeros(32, np.float32), f"{first_lines}\n__global__ void f(float* y, float* x) {{\n{statements}\n}}"
    gpt2lab.emulate(source, "f", 1, 32, [y, np.arange(8, dtype=np.float32)])
    return y


@pytest.mark.parametrize(
    "statements",
    [
        "float sum; sum += x[0]; sum += x[1]; *y = sum;",
        "int i, sum; for (i = 0; i < 4; ++i) sum += x[i]; *y = sum;",
        "float most; for (int i = 0; i < 4; ++i) if (x[i] > most) most = x[i]; *y = most;",
        "float v; if (threadIdx.x < 5) v = 2; y[threadIdx.x] = v;",
        "float sums[2][2]; for (int i = 0; i < 8; ++i) sums[i % 2][i / 4] += x[i]; *y = sums[1][1];",
    ],
)
def test_a_variable_that_was_never_set_is_found_where_the_compiler_would_fold_it_away(statements):
    with pytest.raises(KernelFaultError, match=r"source.cu:3.*never set"):
        run_own(statements)


def test_so_it_is_in_a_helper_beside_host_code():
    helper = "#include <vector>\ntemplate <class T> __device__ T total(T* x) { T sum; sum += *x; return sum; }"
    with pytest.raises(KernelFaultError, match="never set"):
        run_own("*y = total(x);", f"{helper}\nint main() {{ std::vector<int> v; int n; }}")


@pytest.mark.parametrize("kind", ["float", "int", "bool", "T"])
def test_a_function_that_ends_without_its_return_gives_an_undefined_value(kind):
    helper = f"template <class T> __device__ {kind} positive(T v) {{ if (v > 0) return v; }}"
    with pytest.raises(KernelFaultError, match="never set"):
        run_own("*y = positive(-1 - *x);", helper)
    assert run_own("positive(-1 - *x); if (!threadIdx.x) *y = positive(1 + *x);", helper)[0] == 1


def test_a_mark_that_does_not_compile_costs_the_others_nothing():
    with pytest.raises(KernelFaultError, match="never set"):
        run_own("float BOTH; float best; if (*x > best) best = *x; *y = best;", "#define BOTH a = 0, b = 0")


def test_a_variable_may_be_set_late_or_in_part():
    statements = """float last, pair[2]; SHARED tile[32]; int t = threadIdx.x;
    for (int i = 0; i < 4; ++i) { if (i) pair[0] = last; last = x[i]; }
    tile[t] = pair[0]; __syncthreads(); y[t] = tile[31 - t];"""
    assert (run_own(statements, "#define SHARED __shared__ float") == 2).all()


def test_a_read_that_comes_too_soon_is_named_as_the_race_that_it_is(run):
    with pytest.raises(KernelFaultError, match="Shared-memory race"):
        run("y[t] = ((volatile float*)b)[63 - t]; b[t] = n;")


def test_scratch_memory_is_undefined_until_a_launch_writes_it(build):
    kernel = build("KERNEL(float* y, float* scratch, int n) { y[0] = n ? fmaxf(scratch[1], 0) : scratch[1] = 2; }")
    y, scratch, bits = np.zeros(1, np.float32), np.zeros(2, np.float32), np.full(8, 255, np.uint8)

    def run(n):
        kernel.run((1, 1, 1), (1, 1, 1), [y, scratch, np.int32(n)], undefined={1: bits})

    with pytest.raises(KernelFaultError, match="global array argument 1, where nothing was written"):
        run(1)
    run(0)
    run(1)
    assert y[0] == 2 and bits.tolist() == [255] * 4 + [0] * 4


@pytest.mark.parametrize("call", ["y[t] = __shfl_sync(0xffff, t, 0)", "y[t] = __ballot_sync(1, t)", "__syncwarp(0xff)"])
def test_a_lane_must_be_in_its_own_mask(run, call):
    with pytest.raises(KernelFaultError, match="Lane outside its mask"):
        run(f"{call};")


@pytest.mark.parametrize(
    ("source", "most", "words"),
    [
        ("__global__ void __launch_bounds__(4 * {}) f(char* y) {{}}", None, "__launch_bounds__"),
        ("__global__ void f(char* y) {{ __shared__ char s[{}]; s[*y] = 1; *y = s[y[1]]; }}", 49152, "static shared"),
        ("__constant__ char c[{}]; __global__ void f(char* y) {{ *y = c[*y]; }}", 65536, "constant memory"),
    ],
)
def test_what_a_gpu_refuses_is_refused(source, most, words):
    block, fits, too_much = (1, most, most + 1) if most else ((8, 8), 16, 15)
    gpt2lab.emulate(source.format(fits), "f", 1, block, [np.zeros(2, np.int8)])
    with pytest.raises(gpt2lab.KernelError, match=words):
        gpt2lab.emulate(source.format(too_much), "f", 1, block, [np.zeros(2, np.int8)])


def test_a_sources_kernels_share_its_device_variables_and_another_source_has_its_own():
    source = """__device__ int total = 5;
    __global__ void add(int value) { total += value; }
    __global__ void get(int* y) { *y = total; }"""
    y = np.zeros(1, np.int32)
    for value in (1, 2):
        gpt2lab.emulate(source, "add", 1, 1, [value])
    gpt2lab.emulate(source, "get", 1, 1, [y])
    assert y[0] == 8
    gpt2lab.emulate(source + "\nint __device__ other;", "get", 1, 1, [y])
    assert y[0] == 5
