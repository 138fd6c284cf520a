// gpt2lab: fuses gelu residual
// gpt2lab: launch matmul<<<(ceil(N / 64), ceil(M / 64)), (32, 4)>>>
#include "common/copy.cuh"
#include "common/epilogue.cuh"

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  __shared__ __align__(128) half tiles[3][2][64 * 32];
  int m = blockIdx.y * 64, n = blockIdx.x * 64, lane = threadIdx.x;
  auto refill = [&](int step) {
    int column = lane % 4 * 8, k = 32 * step + column;
    for (int row = threadIdx.y * 8 + lane / 4; row < 64 && 32 * step < K; row += 32) {
      int at = swizzled<32>(row, column);
      start_copy(tiles[step % 3][0] + at, x + size_t(min(m + row, M - 1)) * K + min(k, K - 8), k < K);
      start_copy(tiles[step % 3][1] + at, w + size_t(min(n + row, N - 1)) * K + min(k, K - 8), k < K);
    }
    close_copy_group();
  };
  refill(0);
  refill(1);
  float sums[8][4] = {};
  for (int step = 0; 32 * step < K; ++step) {
    wait_for_copies<1>();
    __syncthreads();
    refill(step + 2);
#pragma unroll
    for (int k = 0; k < 32; k += 16) {
      unsigned a[4], b[4];
      load_a<32>(a, tiles[step % 3][0], 16 * threadIdx.y, k);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        load_b<32>(b, tiles[step % 3][1], 16 * j, k);
        mma(sums[2 * j], a, b[0], b[1]);
        mma(sums[2 * j + 1], a, b[2], b[3]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    size_t row = m + 16 * threadIdx.y + lane / 4 + i / 2 % 2 * 8, column = n + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < M && column < N) {
      y[row * N + column] = finish(sums[i / 4][i % 4], bias[column], y[row * N + column]);
    }
  }
}
