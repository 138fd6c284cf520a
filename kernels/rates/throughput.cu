// How fast the whole GPU starts blocks, reads L2, and updates one address.
#include "common/basics.cuh"

extern "C" __global__ void do_nothing() {
}

// Each lap reads all of x, past L1. A thread starts each lap somewhere else, so the compiler cannot keep a value.
extern "C" __global__ void read_l2(float* totals, const float4* x, unsigned count, int laps) {
  unsigned threads = gridDim.x * blockDim.x;
  float total = 0.0f;
  for (int lap = 0; lap < laps; ++lap) {
#pragma unroll 4
    for (unsigned i = (thread_in_grid() + lap * blockDim.x) % threads; i < count; i += threads) {
      float4 four = __ldcg(x + i);
      total += four.x + four.y + four.z + four.w;
    }
  }
  totals[thread_in_grid()] = total;
}

// Launched with one thread a block, so that no two additions are joined before they reach L2.
extern "C" __global__ void add_to_one_address(float* total, int laps) {
  for (int lap = 0; lap < laps; ++lap) {
    atomicAdd(total, 1.0f);
  }
}
