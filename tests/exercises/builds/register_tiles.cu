// gpt2lab: fuses gelu residual
// gpt2lab: launch matmul<<<(ceil(N / 64), ceil(M / 64)), (16, 16)>>>
#include "common/epilogue.cuh"

__global__ void matmul(float* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  __shared__ float x_tile[64][17];
  __shared__ float w_tile[64][17];
  float sums[4][4] = {};
  for (int first = 0; first < K; first += 16) {
    int k = first + threadIdx.x;
    for (int row = threadIdx.y; row < 64; row += 16) {
      size_t m = blockIdx.y * 64 + row, n = blockIdx.x * 64 + row;
      x_tile[row][threadIdx.x] = m < M && k < K ? x[m * K + k] : 0.0f;
      w_tile[row][threadIdx.x] = n < N && k < K ? w[n * K + k] : 0.0f;
    }
    __syncthreads();
    for (int inner = 0; inner < 16; ++inner) {
      for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] += x_tile[threadIdx.y + i / 4 * 16][inner] * w_tile[threadIdx.x + i % 4 * 16][inner];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    size_t m = blockIdx.y * 64 + threadIdx.y + i / 4 * 16, n = blockIdx.x * 64 + threadIdx.x + i % 4 * 16;
    if (m < M && n < N) {
      y[m * N + n] = finish(sums[i / 4][i % 4], bias[n], y[m * N + n]);
    }
  }
}
