// wgmma.cu in miniature. A block owns a 64 x 64 tile of y.
// Thread 128, the producer, has the TMA fill a ring of stages. The first warpgroup, the consumer, multiplies them.
#include "matmul/wgmma_store.cuh"

#define MAP const __grid_constant__ TensorMap

extern "C" __global__ void matmul(MAP y, MAP x, MAP w, const float* bias, int M, int N, int K) {
  int m = blockIdx.y * 64;
  int n = blockIdx.x * 64;
  int steps = (K + 63) / 64;
  if (threadIdx.x < STAGES) {
    shared->full[threadIdx.x].init(1);   // the stage's tiles have landed
    shared->empty[threadIdx.x].init(4);  // the consumer's four warps have left the stage
  }
  __syncthreads();  // the barriers exist before anyone uses them

  if (threadIdx.x >= WARPGROUP) {
    for (int step = 0; step < steps && threadIdx.x == WARPGROUP; ++step) {
      int stage = step % STAGES;
      int lap = step / STAGES;
      shared->empty[stage].wait((lap + 1) % 2);
      shared->full[stage].arrive_and_expect(sizeof(Stage));
      start_tile_load(shared->stages[stage].x, x, shared->full[stage], m, 64 * step);
      start_tile_load(shared->stages[stage].w, w, shared->full[stage], n, 64 * step);
    }
    return;
  }

  float sums[8][4] = {};
  for (int step = 0; step < steps; ++step) {
    int stage = step % STAGES;
    shared->full[stage].wait(0);
    open_wgmma_group();
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
      start_wgmma(sums, describe(shared->stages[stage].x + k), describe(shared->stages[stage].w + k), true);
    }
    close_wgmma_group();
    if (lane_in_warp() == 0) {
      shared->empty[stage].arrive();
    }
    wait_for_wgmmas<0>();
  }
  pin(sums);

#pragma unroll
  for (int i = 0; i < 32; ++i) {
    int column = n + i / 4 * 8 + lane_in_warp() % 4 * 2 + i % 2;
    sums[i / 4][i % 4] += column < N ? bias[column] : 0.0f;
  }
  Outbox().send<half>(y, sums, m + 16 * warp_in_block(), n);
  wait_for_stores<0>();  // shared memory must outlive the copies that read it
}
