// A thread walks a whole row of w, in a dozen blocks.
// gpt2lab: matvec
// gpt2lab: launch matvec<<<(ceil(N / 256), M), 256>>>
#include <cuda_fp16.h>

__global__ void matvec(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  int n = blockIdx.x * blockDim.x + threadIdx.x, m = blockIdx.y;
  if (n >= N) return;
  float sum = bias[n];
  for (int k = 0; k < K; k++)
    sum += __half2float(x[m * K + k]) * __half2float(w[n * K + k]);
  y[m * N + n] = sum;
}
