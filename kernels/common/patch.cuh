// A patch of y whose sum over K is split among a block's warps: ROW_TILES x COLUMN_TILES fragments of 16 x 8.
#pragma once
#include "common/epilogue.cuh"

constexpr int ROWS = 16 * ROW_TILES;
constexpr int COLUMNS = 8 * COLUMN_TILES;
constexpr int ROUNDS = (DEPTH + 32 * WARPS - 1) / (32 * WARPS);

// Eight halves of a row. Rows past the end repeat the last, and are never stored; columns past the end are zeros.
__device__ inline uint4 load_eight(const half* matrix, int row, int rows, int k) {
  return k < DEPTH ? *reinterpret_cast<const uint4*>(matrix + size_t(min(row, rows - 1)) * DEPTH + k) : uint4{};
}

// Adds up the warps' sums, and finishes and stores the patch whose first column is n.
__device__ inline void finish_patch(Out* y, const float (&sums)[ROW_TILES][COLUMN_TILES][4], const float* bias,
                                    int lane, int warp, int n, int M, int N) {
  __shared__ float4 of_warp[WARPS][ROW_TILES][COLUMN_TILES][32];
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i) {
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      of_warp[warp][i][j][lane] = {sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]};
    }
  }
  __syncthreads();  // every warp's sums are there before they are added up

  // A thread now owns single elements of the patch, in the order in which they lie in shared memory.
  const float* partial = reinterpret_cast<const float*>(of_warp);
  for (int element = warp * 32 + lane; element < ROWS * COLUMNS; element += 32 * WARPS) {
    int fragment = element / 128;
    int holder = element / 4 % 32;
    size_t row = blockIdx.y * ROWS + fragment / COLUMN_TILES * 16 + holder / 4 + element / 2 % 2 * 8;
    int column = n + fragment % COLUMN_TILES * 8 + holder % 4 * 2 + element % 2;
    float sum = 0.0f;
    for (int other = 0; other < WARPS; ++other) {
      sum += partial[other * ROWS * COLUMNS + element];
    }
    if (row < M && column < N) {
      y[row * N + column] = finish(sum, bias[column], y[row * N + column]);
    }
  }
}
