// A block owns a small patch of y: ROW_TILES x COLUMN_TILES fragments of 16 x 8. Its warps split the sum over K.
// New since spliced.cu: a weight is converted once for every row of the patch, and multiplied on tensor cores. They
// take halves, so `to_halves` in common/quantized.cuh does the same trick on two codes at once. The rest is
// matvec/batched.cu.
#include "common/overlap.cuh"
#include "common/patch.cuh"
#include "common/quantized.cuh"
#include "common/tensor_core.cuh"

using Row = QuantizedRow<BITS, DEPTH, STRIPS>;

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    matvec(Out* y, const half* x, const unsigned char* w, const float* bias, int M, int N) {
  let_next_kernel_start();
  int lane = threadIdx.x % 32;
  int warp = threadIdx.y % WARPS;
  int m = blockIdx.y * ROWS + lane / 4;
  int n = blockIdx.x * COLUMNS;

  // The weights come from DRAM, far away, so all their loads start first.
  Row::Eight codes[ROUNDS][COLUMN_TILES] = {};
  Row::Factors factors[ROUNDS][COLUMN_TILES] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      const Row& row = reinterpret_cast<const Row*>(w)[min(n + 8 * j + lane / 4, N - 1)];
      int k = 32 * (warp * ROUNDS + round) + lane % 4 * 8;
      if (k < DEPTH) {
        codes[round][j] = row.codes<Row::Eight>(k);
        factors[round][j] = row.factors(k);
      }
    }
  }
  keep_loads_above();
  wait_for_previous_kernel();  // which writes x

  float sums[ROW_TILES][COLUMN_TILES][4] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int k = 32 * (warp * ROUNDS + round) + lane % 4 * 8;
    uint4 b[COLUMN_TILES];
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      b[j] = to_halves(codes[round][j], factors[round][j]);
    }
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) {
      uint4 upper = load_eight(x, m + 16 * i, M, k);
      uint4 lower = load_eight(x, m + 16 * i + 8, M, k);
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j) {
        mma(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, b[j].x, b[j].y);
        mma(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, b[j].z, b[j].w);
      }
    }
  }

  finish_patch(y, sums, bias, lane, warp, n, M, N);
}
