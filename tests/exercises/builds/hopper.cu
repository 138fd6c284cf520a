// A block owns a 64 x 64 tile of y. One thread has the TMA fill a ring, and a warpgroup multiplies its stages.
#include "common/tma.cuh"
#include "common/wgmma.cuh"

#define MAP const __grid_constant__ TensorMap

constexpr int TILE = 64;
constexpr int SLOTS = 3;

struct Shared {
  half x[SLOTS][TILE * TILE];
  half w[SLOTS][TILE * TILE];
  half y[TILE * TILE];
  MBarrier full[SLOTS];
  MBarrier empty[SLOTS];
};

extern "C" __global__ void matmul(MAP y, MAP x, MAP w, const float* bias, int M, int N, int K) {
  extern __shared__ __align__(1024) Shared shared[];
  int lane = threadIdx.x % 32;
  int m = blockIdx.y * TILE;
  int n = blockIdx.x * TILE;
  if (threadIdx.x < SLOTS) {
    shared->full[threadIdx.x].init(1);
    shared->empty[threadIdx.x].init(4);
  }
  __syncthreads();  // the barriers exist before anyone uses them

  Turn<SLOTS> turn;
  if (threadIdx.x >= WARPGROUP) {
    for (int k = 0; k < K && lane == 0; k += TILE, turn.advance()) {
      MBarrier& full = shared->full[turn.slot];
      shared->empty[turn.slot].wait(turn.parity ^ 1);
      full.arrive_and_expect(2 * TILE * TILE * sizeof(half));
      start_tile_load(shared->x[turn.slot], x, full, m, k);
      start_tile_load(shared->w[turn.slot], w, full, n, k);
    }
    return;
  }

  float sums[TILE / 8][4] = {};
  for (int k = 0; k < K; k += TILE, turn.advance()) {
    shared->full[turn.slot].wait(turn.parity);
    open_wgmma_group();
#pragma unroll
    for (int part = 0; part < TILE; part += 16) {
      start_wgmma(sums, describe(shared->x[turn.slot] + part), describe(shared->w[turn.slot] + part), true);
    }
    close_wgmma_group();
    wait_for_wgmmas<0>();  // the stage has been read before it is released
    if (lane == 0) {
      shared->empty[turn.slot].arrive();
    }
  }
  pin(sums);

  int first_row = threadIdx.x / 32 * 16;
#pragma unroll
  for (int i = 0; i < TILE / 2; ++i) {
    int row = first_row + lane / 4 + i / 2 % 2 * 8;
    int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    shared->y[swizzled<TILE>(row, column)] = half(sums[i / 4][i % 4] + bias[min(n + column, N - 1)]);
  }
  publish_shared_writes();
  __syncwarp();  // the warp's rows are whole before the TMA reads them
  if (lane == 0) {
    start_tile_store(y, shared->y + first_row * TILE, m + first_row, n);
    close_store_group();
    wait_for_stores<0>();  // shared memory must outlive the copy that reads it
  }
}
