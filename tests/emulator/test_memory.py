"""Each kind of memory, and how arguments reach a kernel."""

import numpy as np
import pytest

from gpt2lab.errors import KernelError

RANDOM = np.random.default_rng(2)
COPY = "KERNEL(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x]; }"


@pytest.mark.parametrize(("kind", "size"), [("char", 1), ("short", 2), ("uchar4", 4), ("double", 8), ("float4", 16)])
def test_every_width_through_dynamic_shared_memory(launch, kind, size):
    source = f"""KERNEL({kind}* y, const {kind}* __restrict__ x) {{
      extern __shared__ {kind} staged[];
      staged[threadIdx.x] = x[blockIdx.x * 48 + threadIdx.x];
      __syncthreads();
      y[blockIdx.x * 48 + threadIdx.x] = staged[(threadIdx.x + blockIdx.x) % 48];
    }}"""
    x = RANDOM.integers(0, 256, (3, 48, size), dtype=np.uint8)
    y = np.zeros_like(x)
    launch(source, 3, 48, y, x, shared_bytes=48 * size)
    np.testing.assert_array_equal(y, [np.roll(rows, -block, axis=0) for block, rows in enumerate(x)])


def test_a_local_array_with_computed_indices(launch):
    source = """KERNEL(signed char* rows) {
      int sorted[9];
      signed char* row = rows + 9 * (blockIdx.x * blockDim.x + threadIdx.x);
      for (int i = 0; i < 9; ++i) {
        int j = i;
        for (; j > 0 && sorted[j - 1] > row[i]; --j) sorted[j] = sorted[j - 1];
        sorted[j] = row[i];
      }
      for (int i = 0; i < 9; ++i) row[i] = sorted[i];
    }"""
    rows = RANDOM.integers(-128, 128, (80, 9), dtype=np.int8)
    expected = np.sort(rows)
    launch(source, 2, 40, rows)
    np.testing.assert_array_equal(rows, expected)


def test_one_load_reaches_different_spaces_in_different_lanes(launch):
    source = """KERNEL(int* out, int* first, int* second) {
      __shared__ int near[32];
      near[threadIdx.x] = 7;
      int* choices[] = {first, second, near};
      int* chosen = choices[threadIdx.x % 3];
      out[threadIdx.x] = chosen[threadIdx.x] + 1000 * __isShared(chosen);
    }"""
    out = np.zeros(6, np.int32)
    launch(source, 1, 6, out, np.arange(6, dtype=np.int32), np.arange(10, 16, dtype=np.int32))
    assert out.tolist() == [0, 11, 1007, 3, 14, 1007]


def test_constants_and_device_variables(build):
    kernel = build("""__constant__ float gain[8];
    __constant__ short steps[] = {1, -2, 3, -4};
    __device__ float bias = 0.5f;
    KERNEL(float* out) {
      out[threadIdx.x] = gain[threadIdx.x] * steps[threadIdx.x] + bias;
      __syncthreads();
      if (threadIdx.x == 0) bias += 1;
    }""")
    out, one, four = np.zeros(4, np.float32), (1, 1, 1), (4, 1, 1)
    kernel.run(one, four, [out], constants={"gain": np.float32([1, 2, 3, 4])})
    assert out.tolist() == [1.5, -3.5, 9.5, -15.5]
    kernel.run(one, four, [out])
    assert out.tolist() == [2.5, -2.5, 10.5, -14.5]
    with pytest.raises(KernelError, match=r"no __constant__ named 'gian'.*gain"):
        kernel.run(one, four, [out], constants={"gian": out})
    with pytest.raises(KernelError, match="has 32 bytes"):
        kernel.run(one, four, [out], constants={"gain": np.zeros(9, np.float32)})


def test_atomics(launch):
    source = """#include <cuda_fp16.h>
    KERNEL(int* histogram, int* order, float* sum, half* halves, long long* largest, const int* x) {
      __shared__ int bins[8];
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (threadIdx.x < 8) bins[threadIdx.x] = 0;
      __syncthreads();
      atomicAdd(&bins[x[i]], 1);
      __syncthreads();
      if (threadIdx.x < 8) atomicAdd(&histogram[threadIdx.x], bins[threadIdx.x]);
      order[atomicAdd(&histogram[8], 1)] = i;
      atomicAdd(sum, 0.25f * x[i]);
      atomicAdd(&halves[i % 2], half(1.0f));
      atomicMax(largest, (long long)x[i] << 40);
    }"""
    x = RANDOM.integers(0, 8, 300, dtype=np.int32)
    histogram, order = np.zeros(9, np.int32), np.zeros(300, np.int32)
    total, halves, largest = np.zeros(1, np.float32), np.zeros(2, np.float16), np.full(1, -1, np.int64)
    launch(source, 3, 100, histogram, order, total, halves, largest, x)
    assert histogram.tolist() == [*np.bincount(x), 300]
    assert sorted(order) == list(range(300))
    assert (total[0], halves.tolist(), largest[0]) == (x.sum() / 4, [150, 150], 7 << 40)


@pytest.mark.parametrize("races", [True, False])
def test_cp_async_reads_only_what_it_is_told_to_and_fills_the_rest_with_zeros(launch, races):
    source = """KERNEL(float4* y, const float* x, int n) {
      __shared__ float4 tile[32];
      int bytes = 4 * max(0, min(4, n - 4 * int(threadIdx.x)));
      unsigned slot = __cvta_generic_to_shared(&tile[threadIdx.x]);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(slot), "l"(x + 4 * threadIdx.x), "r"(bytes));
      asm volatile("cp.async.wait_all;" ::: "memory");
      y[threadIdx.x] = tile[threadIdx.x];
    }"""
    x, y = np.arange(1, 51, dtype=np.float32), np.ones(128, np.float32)
    launch(source, 1, 32, y, x, np.int32(50), races=races)
    np.testing.assert_array_equal(y, np.pad(x, (0, 78)))


def test_scalars_structures_null_pointers_and_aliases(launch):
    source = """struct Table { int entries[4]; };
    KERNEL(double* out, double* same, const float* missing, Table table, bool flag, double scale) {
      out[threadIdx.x] = scale * table.entries[threadIdx.x] + flag + 10 * (out == same) + (missing ? *missing : 100);
    }"""
    out, table = np.zeros(4), np.int32([1, 2, 3, 4]).view("V16")[0]
    launch(source, 1, 4, out, out, np.uint64(0), table, np.bool_(True), np.float64(0.5))
    assert out.tolist() == [111.5, 112, 112.5, 113]


def test_an_address_keeps_its_offset_into_the_owning_array(launch):
    out = np.zeros(2, np.uint64)
    source = "KERNEL(size_t* out, char* a, char* b) { out[0] = size_t(a) % 256; out[1] = size_t(b) % 256; }"
    launch(source, 1, 1, out, np.zeros(3, np.uint8), np.zeros((9, 10), np.float32)[7:][1])
    assert out.tolist() == [0, 320 % 256]


def test_where_nothing_looks_for_it_unwritten_shared_memory_reads_as_nan(launch):
    out = np.zeros(2, np.float32)
    source = """KERNEL(float* out) {
      __shared__ float tile[2];
      if (threadIdx.x == 0) tile[0] = 1;
      __syncthreads();
      out[threadIdx.x] = tile[threadIdx.x];
    }"""
    launch(source, 1, 2, out, races=False)
    np.testing.assert_array_equal(out, [1, np.nan])


@pytest.mark.parametrize(
    ("grid", "block", "second", "options", "message"),
    [
        (0, 4, [np.zeros(4)], {}, "A grid must have three extents"),
        (1, (64, 32, 1), [np.zeros(4)], {}, "has 2048 threads"),
        (1, 4, [], {}, "takes 2 arguments, but 1"),
        (1, 4, [np.int32(3)], {}, "Parameter 1 has 8 bytes"),
        (1, 4, [3], {}, "must be a NumPy array or scalar"),
        (1, 4, [np.zeros(8)[::2]], {}, "C-contiguous"),
        (1, 4, [np.zeros(4)], {"shared_bytes": 300_000}, "300,000 bytes of shared memory"),
    ],
)
def test_a_bad_launch_is_refused(launch, grid, block, second, options, message):
    with pytest.raises(KernelError, match=message):
        launch(COPY, grid, block, np.zeros(4, np.float32), *second, **options)
