"""libcu++'s barriers and pipelines, and cooperative groups: right where they are used well, and caught where not."""

import numpy as np
import pytest

import gpt2lab

START = """#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/barrier>
#include <cuda/pipeline>
namespace cg = cooperative_groups;
__global__ void run(float* y, const float* x) {
  auto block = cg::this_thread_block();
  int i = threadIdx.x;
  __shared__ alignas(16) float s[128];
"""
BARRIER = "__shared__ cuda::barrier<cuda::thread_scope_block> gate; if (i == 0) init(&gate, 128); block.sync();"
PIPELINE = "__shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state; float sum = 0;"
X = np.arange(128, dtype=np.float32)
# The body, the line that makes it safe, and what it gives.
CASES = {
    "barrier": (BARRIER + "s[i] = x[i]; WAIT y[i] = s[127 - i];", "gate.wait(gate.arrive());", X[::-1]),
    "drop": (
        BARRIER + "s[i] = x[i]; if (i >= 64) { gate.arrive_and_drop(); return; } WAIT y[i] = s[127 - i];",
        "gate.arrive_and_wait(); gate.arrive_and_wait();",
        np.where(X < 64, X[::-1], 0),
    ),
    "copy to a barrier": (
        BARRIER + "cuda::memcpy_async(block, s, x, 512, gate); WAIT y[i] = s[127 - i];",
        "gate.arrive_and_wait();",
        X[::-1],
    ),
    "pipeline": (
        PIPELINE
        + """auto pipe = cuda::make_pipeline(block, &state);
        for (int turn = 0, next = 0; turn < 4; ++turn) {
          for (; next < 4 && next < turn + 2; ++next) {
            pipe.producer_acquire();
            cuda::memcpy_async(block, s + next % 2 * 32, x + 32 * next, cuda::aligned_size_t<16>(128), pipe);
            pipe.producer_commit();
          }
          WAIT sum += s[turn % 2 * 32 + i % 32]; pipe.consumer_release();
        }
        y[i] = sum;""",
        "pipe.consumer_wait();",
        np.tile(X.reshape(4, 32).sum(axis=0), 4),
    ),
    "group's copy": ("cg::memcpy_async(block, s, x, 512); WAIT y[i] = s[127 - i];", "cg::wait(block);", X[::-1]),
    "wide tile": (
        """auto tile = cg::tiled_partition<64>(block);
        float sum = cg::reduce(tile, x[i], cg::plus<float>()) + cg::inclusive_scan(tile, 1.0f) + tile.shfl(x[i], 40);
        s[i] = sum; WAIT y[i] = s[i ^ 63];""",
        "tile.sync();",
        (lambda rows: (rows.sum(axis=1)[:, None] + np.arange(64, 0, -1) + rows[:, 40:41]).ravel())(X.reshape(2, 64)),
    ),
}


def run(body, blocks=1, threads=128):
    y = np.zeros(128, np.float32)
    gpt2lab.emulate(f"{START}{body}\n}}", "run", blocks, threads, [y, X])
    return y


@pytest.mark.parametrize("name", CASES)
def test_it_runs_with_its_wait_and_is_refused_without(name):
    body, wait, expected = CASES[name]
    np.testing.assert_array_equal(run(body.replace("WAIT", wait)), expected)
    with pytest.raises(gpt2lab.KernelError, match=r"race|Missing|Undefined|misuse"):
        run(body.replace("WAIT", ""))


def test_a_grid_meets_twice():
    body = """auto grid = cg::this_grid();
    int j = grid.thread_rank();
    y[j] = x[j]; grid.sync(); float other = y[127 - j]; WAIT y[j] = other;"""
    np.testing.assert_array_equal(run(body.replace("WAIT", "grid.sync();"), 4, 32), X[::-1])
    with pytest.raises(gpt2lab.KernelError, match="Global-memory race"):
        run(body.replace("WAIT", ""), 4, 32)


def test_atomics_are_counted_by_thread_and_by_sector():
    source = """__global__ void add(float* y) {
      __shared__ int count;
      count = 0; __syncthreads();
      atomicAdd(y + threadIdx.x % 16, 1.0f);
      if (threadIdx.x < 5) atomicAdd(&count, 1);
    }"""
    counts = gpt2lab.emulate(source, "add", 3, 64, [np.zeros(16, np.float32)])
    assert (counts.atomics, counts.global_atomic_sectors, counts.global_store_sectors) == (3 * 69, 3 * 2 * 2, 0)
