// One launch writes every product to scratch, and in a second a thread adds up each row.
// gpt2lab: matvec
// gpt2lab: scratch float products[M][N][K]
// gpt2lab: launch multiply<<<(N, ceil(K / 256), M), 256>>>
// gpt2lab: launch add_up<<<ceil(M * N / 32), 32>>>
#include <cuda_fp16.h>

__global__ void multiply(float* products, const half* x, const half* w, int N, int K) {
  int n = blockIdx.x, k = blockIdx.y * blockDim.x + threadIdx.x, m = blockIdx.z;
  if (k < K) products[((size_t)m * N + n) * K + k] = __half2float(x[m * K + k]) * __half2float(w[n * K + k]);
}

__global__ void add_up(Out* y, const float* products, const float* bias, int M, int N, int K) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= M * N) return;
  float sum = 0.0f;
  for (int k = 0; k < K; k++)
    sum += products[(size_t)i * K + k];
  y[i] = sum + bias[i % N];
}
