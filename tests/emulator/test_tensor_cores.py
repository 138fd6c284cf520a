"""mma.sync against the fragment layouts of the PTX manual, and wmma against NumPy."""

import ml_dtypes
import numpy as np
import pytest

RANDOM = np.random.default_rng(3)


def small_integers(shape, dtype):
    """Their products and sums are exact in every format."""
    return RANDOM.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(("kind", "depth"), [("f16", 16), ("f16", 8), ("tf32", 8), ("tf32", 4)])
def test_mma_follows_the_documented_layout(launch, kind, depth):
    dtype = np.float16 if kind == "f16" else np.float32
    words = depth * np.dtype(dtype).itemsize // 4  # in a row of a or b
    a_registers, b_registers = ("{%4, %5, %6, %7}", "{%8, %9}") if words == 8 else ("{%4, %5}", "{%8}")
    source = f"""KERNEL(float* c, const unsigned* a, const unsigned* b) {{
      int warp = blockIdx.x * 2 + threadIdx.x / 32, group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
      a += (warp * 16 + group) * {words} + place;
      b += group * {words} + place;
      c += (warp * 16 + group) * 8 + 2 * place;
      for (int twice = 0; twice < 2; ++twice)
        asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 "
            "{{%0, %1, %2, %3}}, {a_registers}, {b_registers}, {{%0, %1, %2, %3}};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[64]), "+f"(c[65])
            : "r"(a[0]), "r"(a[{8 * words}]), "r"(a[{words - 4}]), "r"(a[{9 * words - 4}]),
              "r"(b[0]), "r"(b[{words - 4}]));
    }}"""
    a, b = small_integers((64, depth), dtype), small_integers((8, depth), dtype)
    c = small_integers((64, 8), np.float32)
    expected = c + 2 * a @ b.T
    launch(source, 2, 64, c, a, b)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(launch, count, transposed):
    source = f"""KERNEL(unsigned* out, const uint4* in) {{
      __shared__ uint4 rows[32];
      rows[threadIdx.x] = in[threadIdx.x];
      __syncwarp();
      unsigned address = threadIdx.x < {8 * count} ? __cvta_generic_to_shared(&rows[threadIdx.x]) : 12345, d[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 "
                   "{{{", ".join(f"%{index}" for index in range(count))}}}, [%4];"
                   : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(address) : "memory");
      for (int tile = 0; tile < {count}; ++tile) out[32 * tile + threadIdx.x] = d[tile];
    }}"""
    tiles, out = np.arange(256, dtype=np.uint16).reshape(4, 8, 8), np.zeros((count, 8, 8), np.uint16)
    launch(source, 1, 32, out, tiles)
    np.testing.assert_array_equal(out, (tiles.swapaxes(1, 2) if transposed else tiles)[:count])


@pytest.mark.parametrize(("operand", "result"), [("half", "float"), ("half", "half"), ("float", "float")])
@pytest.mark.parametrize("layouts", [("row", "col", "row"), ("col", "row", "col")])
def test_wmma(launch, operand, result, layouts):
    depth, element = (16, "half") if operand == "half" else (8, "precision::tf32")
    source = f"""#include <mma.h>
    using namespace nvcuda::wmma;
    KERNEL({result}* c, const {operand}* a, const {operand}* b) {{
      fragment<matrix_a, 16, 16, {depth}, {element}, {layouts[0]}_major> left;
      fragment<matrix_b, 16, 16, {depth}, {element}, {layouts[1]}_major> right;
      fragment<accumulator, 16, 16, {depth}, {result}> sums;
      load_matrix_sync(left, a, 32);
      load_matrix_sync(right, b, 32);
      load_matrix_sync(sums, c, 32, mem_{layouts[2]}_major);
      mma_sync(sums, left, right, sums);
      for (int i = 0; i < sums.num_elements; ++i) sums.x[i] += sums.x[i];
      store_matrix_sync(c, sums, 32, mem_{layouts[2]}_major);
    }}"""
    dtypes = {"half": np.float16, "float": np.float32}
    stored = [small_integers((32, 32), dtypes[kind]) for kind in (operand, operand, result)]
    a, b, c = (matrix if layout == "row" else matrix.T for matrix, layout in zip(stored, layouts, strict=True))
    expected = c.copy()
    expected[:16, :16] = 2 * (c[:16, :16] + a[:16, :depth] @ b[:depth, :16])
    launch(source, 1, 32, stored[2], *stored[:2])
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(("M", "N"), [(32, 8), (8, 32)])
@pytest.mark.parametrize(("operand", "result"), [("half", "float"), ("half", "half"), ("__nv_bfloat16", "float")])
@pytest.mark.parametrize("layouts", [("row", "col", "row"), ("col", "row", "col")])
def test_wmma_of_tall_and_wide_shapes(launch, M, N, operand, result, layouts):
    source = f"""#include <cuda_bf16.h>
    #include <mma.h>
    using namespace nvcuda::wmma;
    KERNEL({result}* c, const {operand}* a, const {operand}* b) {{
      fragment<matrix_a, {M}, {N}, 16, {operand}, {layouts[0]}_major> left;
      fragment<matrix_b, {M}, {N}, 16, {operand}, {layouts[1]}_major> right;
      fragment<accumulator, {M}, {N}, 16, {result}> sums;
      load_matrix_sync(left, a, 32);
      load_matrix_sync(right, b, 32);
      load_matrix_sync(sums, c, 32, mem_{layouts[2]}_major);
      mma_sync(sums, left, right, sums);
      store_matrix_sync(c, sums, 32, mem_{layouts[2]}_major);
    }}"""
    dtypes = {"half": np.float16, "float": np.float32, "__nv_bfloat16": ml_dtypes.bfloat16}
    stored = [small_integers((32, 32), dtypes[kind]) for kind in (operand, operand, result)]
    a, b, c = (matrix if layout == "row" else matrix.T for matrix, layout in zip(stored, layouts, strict=True))
    expected = c.copy()
    expected[:M, :N] += a[:M, :16].astype(np.float32) @ b[:16, :N].astype(np.float32)
    launch(source, 1, 32, stored[2], *stored[:2])
    np.testing.assert_array_equal(c, expected)


def test_tf32_keeps_ten_bits_and_rounds_ties_away_from_zero(launch):
    source = """KERNEL(unsigned* data) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(data[threadIdx.x]) : "f"(__uint_as_float(data[threadIdx.x])));
    }"""
    data = np.float32([1 + 2**-10, 1 + 2**-11, -1 - 2**-11, 1 + 2**-12])
    launch(source, 1, 4, data)
    assert data.tolist() == [1 + 2**-10, 1 + 2**-10, -1 - 2**-10, 1]


def test_zero_times_nan_is_still_nan(launch):
    source = """KERNEL(float2* c, const unsigned* b) {
      float2 top = {1, 1}, bottom = {1, 1};
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                   "{%0, %1, %2, %3}, {%4, %4}, {%5}, {%0, %1, %2, %3};"
                   : "+f"(top.x), "+f"(top.y), "+f"(bottom.x), "+f"(bottom.y) : "r"(0), "r"(b[threadIdx.x]));
      c[threadIdx.x] = top;
    }"""
    b, c = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float32)
    launch(source, 1, 32, c, b)
    assert (c == 1).all()
    b[5, 0] = np.nan
    launch(source, 1, 32, c, b)
    assert (np.isnan(c) == (np.arange(8) == 5)).all()


EXACT_WMMA = """#include <mma.h>
using namespace nvcuda::wmma;
KERNEL({sum}* y, const {kind}* x, const {kind}* w) {{
  fragment<matrix_a, {m}, {n}, {k}, {kind}, {order}_major> a;
  fragment<matrix_b, {m}, {n}, {k}, {kind}, {order}_major> b;
  fragment<accumulator, {m}, {n}, {k}, {sum}> c;
  load_matrix_sync(a, x, 32), load_matrix_sync(b, w, 32), load_matrix_sync(c, y, 32, mem_{order}_major);
  mma_sync(c, a, b, c);
  store_matrix_sync(y, c, 32, mem_{order}_major);
}}"""


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "order"),
    [
        ("signed char", np.int8, (16, 16, 16), "row"),
        ("unsigned char", np.uint8, (32, 8, 16), "col"),
        ("signed char", np.int8, (8, 32, 16), "row"),
        ("double", np.float64, (8, 8, 4), "row"),
        ("double", np.float64, (8, 8, 4), "col"),
    ],
)
def test_wmma_on_bytes_and_doubles_is_exact(launch, kind, dtype, shape, order):
    (m, n, k), sums = shape, np.float64 if kind == "double" else np.int32
    numbers = np.random.default_rng(0).integers(-128, 128, (3, 32, 32))
    y, x, w = numbers[0].astype(sums), numbers[1].astype(dtype), numbers[2].astype(dtype)
    expected = y.copy()
    c, a, b = (each if order == "row" else each.T for each in (expected, x.astype(sums), w.astype(sums)))
    c[:m, :n] += a[:m, :k] @ b[:k, :n]
    source = EXACT_WMMA.format(sum="double" if kind == "double" else "int", kind=kind, m=m, n=n, k=k, order=order)
    launch(source, 1, 32, y, x, w)
    np.testing.assert_array_equal(y, expected)
