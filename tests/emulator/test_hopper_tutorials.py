"""Hopper's features as tutorials use them: through libcu++ and cooperative groups, with none of the lab's headers."""

import numpy as np
import pytest

import gpt2lab

TILE = """
#include <cuda.h>
#include <cuda/barrier>
using Barrier = cuda::barrier<cuda::thread_scope_block>;
namespace cde = cuda::device::experimental;
__global__ void kernel(PARAMETER) {
  __shared__ alignas(128) TYPE tile[16][32];
  #pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ Barrier landed;
  if (threadIdx.x == 0) init(&landed, 1), cde::fence_proxy_async_shared_cta();
  __syncthreads();
  if (threadIdx.x == 0) {
    cde::cp_async_bulk_tensor_2d_global_to_shared(&tile, MAP, 32, 16, landed);
    landed.wait(cuda::device::barrier_arrive_tx(landed, 1, sizeof(tile)));
  }
  __syncthreads();
  tile[1][threadIdx.x] += 7;
  cde::fence_proxy_async_shared_cta();
  __syncthreads();
  if (threadIdx.x == 0) {
    cde::cp_async_bulk_tensor_2d_shared_to_global(MAP, 32, 16, &tile);
    cde::cp_async_bulk_commit_group();
    cde::cp_async_bulk_wait_group_read<0>();
  }
}"""
BY_VALUE = TILE.replace("PARAMETER", "const __grid_constant__ CUtensorMap map").replace("MAP", "&map")
BY_POINTER = TILE.replace("PARAMETER", "const CUtensorMap* map").replace("MAP", "map")

HISTOGRAM = """
#include <cooperative_groups.h>
__global__ void __cluster_dims__(4) kernel(int* counts, const int* x) {
  __shared__ int own[32];
  auto cluster = cooperative_groups::this_cluster();
  own[threadIdx.x] = 0;
  cluster.sync();
  int value = x[blockIdx.x * 32 + threadIdx.x];
  atomicAdd(cluster.map_shared_rank(own, value / 32) + value % 32, 1);
  cluster.sync();
  atomicAdd(counts + cluster.block_rank() * 32 + threadIdx.x, own[threadIdx.x]);
}"""
FENCE = "#include <cuda/ptx>\n__global__ void kernel() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }"


@pytest.mark.parametrize(
    ("source", "name", "dtype"),
    [(BY_VALUE, "int", np.int32), (BY_POINTER, "unsigned short", np.uint16)],
    ids=["by value", "by pointer"],
)
def test_a_tile_of_whole_numbers_goes_to_shared_memory_and_back(source, name, dtype):
    x = np.arange(64 * 64, dtype=dtype).reshape(64, 64)
    expected = x.copy()
    expected[17, 32:] += 7
    tiles = gpt2lab.TensorMap(x, (16, 32), swizzle=False)
    gpt2lab.emulate(source.replace("TYPE", name), "kernel", 1, 32, [tiles], gpu="H100")
    np.testing.assert_array_equal(x, expected)


def test_a_cluster_keeps_one_histogram_in_its_shared_memories():
    x, counts = np.random.default_rng(0).integers(128, size=256, dtype=np.int32), np.zeros(128, np.int32)
    gpt2lab.emulate(HISTOGRAM, "kernel", 8, 32, [counts, x], gpu="H100")
    np.testing.assert_array_equal(counts, np.bincount(x, minlength=128))


@pytest.mark.parametrize("source", [BY_VALUE.replace("TYPE", "int"), HISTOGRAM, FENCE], ids=["tile", "cluster", "ptx"])
def test_on_an_older_card_the_error_says_which_to_take(source):
    with pytest.raises(gpt2lab.KernelError, match=r'needs a Hopper GPU.*gpu="H100"'):
        gpt2lab.emulate(source, "kernel", 1, 32, [])


def move_registers(bounds, producer, consumers, threads=384):
    source = f"""__global__ void {bounds} kernel() {{
      if (threadIdx.x < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 {producer};");
      else asm volatile("setmaxnreg.inc.sync.aligned.u32 {consumers};");
    }}"""
    gpt2lab.emulate(source, "kernel", 2, threads, [], gpu="H100")


@pytest.mark.parametrize(
    "counts", [("__launch_bounds__(384, 1)", 24, 240), ("__maxnreg__(168)", 40, 232), ("", 40, 240)], ids=str
)
def test_registers_move_within_what_the_block_has(counts):
    move_registers(*counts)


@pytest.mark.parametrize(
    ("counts", "words"),
    [((40, 240), "waits for ever .* 64,512"), ((20, 240, 256), "multiple of 8"), ((232, 40, 256), "cannot shrink")],
)
def test_a_wrong_count_of_registers_is_caught(counts, words):
    with pytest.raises(gpt2lab.KernelError, match=f"Wrong register count at source.cu:[23].*{words}"):
        move_registers("__launch_bounds__(384, 1)", *counts)


def test_a_vector_atomic_updates_each_element():
    source = """__global__ void kernel(float4* y) {
      float4 old = atomicAdd(y, make_float4(1, 2, 3, 4));
      y[1 + threadIdx.x] = old;
    }"""
    y = np.zeros((3, 4), np.float32)
    gpt2lab.emulate(source, "kernel", 1, 2, [y], gpu="H100")
    np.testing.assert_array_equal(y, np.outer([2, 0, 1], [1, 2, 3, 4]))
