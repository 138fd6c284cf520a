// A block owns a small patch of y: ROW_TILES x COLUMN_TILES fragments of 16 x 8. Its warps split the sum over K.
// New since spliced.cu: a weight is converted once for every row of the patch, and multiplied on tensor cores. They
// take halves, so `to_halves` in common/quantized.cuh does the same trick on two codes at once. The rest is
// matvec/batched.cu.
#include "common/epilogue.cuh"
#include "common/overlap.cuh"
#include "common/quantized.cuh"
#include "common/tensor_core.cuh"

using Row = QuantizedRow<BITS, DEPTH, STRIPS>;
constexpr int ROWS = 16 * ROW_TILES;
constexpr int COLUMNS = 8 * COLUMN_TILES;
constexpr int ROUNDS = (DEPTH + 32 * WARPS - 1) / (32 * WARPS);

// Eight halves of a row. Rows past the end repeat the last, and are never stored; columns past the end are zeros.
__device__ inline uint4 load_eight(const half* matrix, int row, int rows, int k) {
  return k < DEPTH ? *reinterpret_cast<const uint4*>(matrix + size_t(min(row, rows - 1)) * DEPTH + k) : uint4{};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    matvec(Out* y, const half* x, const unsigned char* w, const float* bias, int M, int N) {
  __shared__ float4 of_warp[WARPS][ROW_TILES][COLUMN_TILES][32];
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
