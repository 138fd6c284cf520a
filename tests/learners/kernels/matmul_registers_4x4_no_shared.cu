// A thread owns 4 x 4 outputs, and reads pairs of halves straight from global memory.
// gpt2lab: matmul
// gpt2lab: needs K % 2 == 0
// gpt2lab: launch matmul<<<(ceil(N / 64), ceil(M / 32)), (16, 8)>>>
#include <cuda_fp16.h>

__global__ void matmul(Out* y, const half* __restrict__ x, const half* __restrict__ w, const float* bias, int M, int N,
                       int K) {
  int top = (blockIdx.y * 8 + threadIdx.y) * 4, left = (blockIdx.x * 16 + threadIdx.x) * 4;
  float sums[4][4] = {};
  for (int k = 0; k < K; k += 2) {
    float2 a[4], b[4];
    for (int i = 0; i < 4; i++) {
      a[i] = __half22float2(*(const half2*)&x[min(top + i, M - 1) * K + k]);
      b[i] = __half22float2(*(const half2*)&w[min(left + i, N - 1) * K + k]);
    }
    for (int i = 0; i < 4; i++)
      for (int j = 0; j < 4; j++)
        sums[i][j] += a[i].x * b[j].x + a[i].y * b[j].y;
  }
  for (int i = 0; i < 4; i++)
    for (int j = 0; j < 4; j++)
      if (top + i < M && left + j < N) y[(top + i) * N + left + j] = sums[i][j] + bias[left + j];
}
