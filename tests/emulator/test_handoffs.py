"""Warps and blocks that hand data to each other: mbarriers, barriers with a count, and bounded waits."""

from pathlib import Path

import numpy as np
import pytest

HEADER = (Path(__file__).parents[2] / "kernels/common/mbarrier.cuh").read_text()
PRELUDE = """
__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#define COPY(to, from) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" \\
    :: "r"(shared_address(&to)), "l"(&from) : "memory")
#define SPIN(until) for (int lap = 1; !(until); ++lap) { \\
    if (lap > 1 << 20) *fault = 1; \\
    if (lap % 256 == 0 && *fault) break; \\
    __nanosleep(20); }
""" + HEADER.partition('.cuh"')[2]

# One warp fills a ring of three slots. Eight warps add up each slot, and pass the sum on to the next block.
RING = """KERNEL(int* out, const int* x, volatile int* mail, volatile int* fault, int turns) {
  __shared__ __align__(16) int ring[3][256];
  __shared__ int sums[8];
  __shared__ MBarrier full[3], empty[3];
  int t = threadIdx.x, lane = t % 32, warp = t / 32;
  if (t < 3) full[t].init(32), empty[t].init(8);
  __syncthreads();  // initialised
  if (warp == 8) {
    for (int turn = 0; turn < turns; ++turn) {
      int slot = turn % 3;
      SPIN(empty[slot].has_ended(turn / 3 % 2 ^ 1));
      for (int i = 4 * lane; i < 256; i += 128) COPY(ring[slot][i], x[(turn * gridDim.x + blockIdx.x) * 256 + i]);
      full[slot].arrive_after_copies();
    }
    return;
  }
  int carried = 0;
  for (int turn = 0; turn < turns; ++turn) {
    int slot = turn % 3;
    SPIN(full[slot].has_ended(turn / 3 % 2));
    int sum = __reduce_add_sync(~0u, ring[slot][255 - t]);
    __syncwarp();
    if (lane == 0) empty[slot].arrive();
    if (lane == 0) sums[warp] = sum;
    sync_some<1, 256>();  // written
    if (t == 40 * blockIdx.x) {
      for (int i = 0; i < 8; ++i) carried += sums[i];
      mail[turn * gridDim.x + (blockIdx.x + 1) % gridDim.x] = carried;
    }
    sync_some<1, 256>();  // read
    SPIN(carried = mail[turn * gridDim.x + blockIdx.x]);
  }
  out[blockIdx.x * 256 + t] = carried;
}"""


def run_ring(launch, source=RING, blocks=3, turns=8, **options):
    x = np.random.default_rng(0).integers(1, 9, (turns, blocks, 256), np.int32)
    out, mail, fault = np.zeros((blocks, 256), np.int32), np.zeros((turns, blocks), np.int32), np.zeros(1, np.int32)
    launch(PRELUDE + source, blocks, 288, out, x, mail, fault, np.int32(turns), **options)
    carried = np.zeros(blocks, int)
    for sums in x.sum(axis=2):
        carried = np.roll(carried + sums, 1)
    assert not fault[0]
    np.testing.assert_array_equal(out, carried[:, None].repeat(256, axis=1))


@pytest.mark.parametrize("races", [True, False])
def test_a_sound_ring_passes(launch, races):
    run_ring(launch, races=races)
