// A block of 64 owns one output, and adds its partial sums in a tree with a barrier a level.
// gpt2lab: matmul
// gpt2lab: launch matmul<<<(N, M), 64>>>
#include <cuda_fp16.h>

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  __shared__ float partial[64];
  int n = blockIdx.x, m = blockIdx.y, t = threadIdx.x;
  float sum = 0.0f;
  for (int k = t; k < K; k += 64)
    sum += __half2float(x[m * K + k]) * __half2float(w[n * K + k]);
  partial[t] = sum;
  for (int stride = 32; stride > 0; stride /= 2) {
    __syncthreads();  // the last level is written
    if (t < stride) partial[t] += partial[t + stride];
  }
  if (t == 0) y[m * N + n] = partial[0] + bias[n];
}
