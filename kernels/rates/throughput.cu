// How fast the whole GPU starts blocks, reads L2, and updates one address.
#include "common/basics.cuh"

extern "C" __global__ void do_nothing() {
}

// The grid goes round and round x, past L1, with one load a thread in each lap. `count` is a power of 2. No branch lies
// between the unrolled loads, so they are in flight together.
extern "C" __global__ void read_l2(float* totals, const float4* x, unsigned count, int laps) {
  unsigned i = thread_in_grid();
  float total = 0.0f;
#pragma unroll 4
  for (int lap = 0; lap < laps; ++lap) {
    float4 four = __ldcg(x + (i & count - 1));
    total += four.x + four.y + four.z + four.w;
    i += gridDim.x * blockDim.x;
  }
  totals[thread_in_grid()] = total;
}

// Launched with one thread a block, so that no two additions are joined before they reach L2.
extern "C" __global__ void add_to_one_address(float* total, int laps) {
  for (int lap = 0; lap < laps; ++lap) {
    atomicAdd(total, 1.0f);
  }
}
