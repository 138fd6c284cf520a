// A block owns a small patch of y: ROW_TILES x COLUMN_TILES fragments of 16 x 8. Its warps split the sum over K.
// New since warp.cu: a weight serves every row of the patch, on tensor cores. It needs no stop in shared memory:
// a sum does not care about the order of its terms, so a lane loads 8 adjacent halves of x and of w, and hands them to
// mma as if they were the scattered ones that mma expects.
#include "common/overlap.cuh"
#include "common/patch.cuh"
#include "common/tensor_core.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    matvec(Out* y, const half* x, const half* w, const float* bias, int M, int N) {
  let_next_kernel_start();
  int lane = threadIdx.x % 32;
  int warp = threadIdx.y % WARPS;
  int m = blockIdx.y * ROWS + lane / 4;
  int n = blockIdx.x * COLUMNS;

  // The weights come from DRAM, far away, so all their loads start first.
  uint4 b[ROUNDS][COLUMN_TILES];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      b[round][j] = load_eight(w, n + 8 * j + lane / 4, N, 32 * (warp * ROUNDS + round) + lane % 4 * 8);
    }
  }
  keep_loads_above();
  wait_for_previous_kernel();  // which writes x

  float sums[ROW_TILES][COLUMN_TILES][4] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int k = 32 * (warp * ROUNDS + round) + lane % 4 * 8;
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) {
      uint4 upper = load_eight(x, m + 16 * i, M, k);
      uint4 lower = load_eight(x, m + 16 * i + 8, M, k);
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j) {
        mma(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, b[round][j].x, b[round][j].y);
        mma(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, b[round][j].z, b[round][j].w);
      }
    }
  }

  finish_patch(y, sums, bias, lane, warp, n, M, N);
}
