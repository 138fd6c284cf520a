// Tiles of 32 x 32 floats, with w's tile read down a column, so all lanes hit one bank.
// gpt2lab: matmul
// gpt2lab: launch matmul<<<(ceil(N / 32), ceil(M / 32)), (32, 32)>>>
#include <cuda_fp16.h>

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  __shared__ float a[32][32], b[32][32];
  int tx = threadIdx.x, ty = threadIdx.y;
  int m = blockIdx.y * 32 + ty, n = blockIdx.x * 32 + tx, w_row = blockIdx.x * 32 + ty;
  float sum = 0.0f;
  for (int start = 0; start < K; start += 32) {
    a[ty][tx] = m < M && start + tx < K ? __half2float(x[m * K + start + tx]) : 0.0f;
    b[ty][tx] = w_row < N && start + tx < K ? __half2float(w[w_row * K + start + tx]) : 0.0f;
    __syncthreads();  // the tiles are whole
    for (int k = 0; k < min(32, K - start); k++)
      sum += a[ty][k] * b[tx][k];
    __syncthreads();  // nobody still reads them
  }
  if (m < M && n < N) y[m * N + n] = sum + bias[n];
}
