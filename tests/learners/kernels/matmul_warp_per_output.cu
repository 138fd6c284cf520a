// A warp owns one output: its lanes stride along K, and shuffles add them up.
// gpt2lab: matmul
// gpt2lab: launch matmul<<<(ceil(N / 8), M), 256>>>
#include <cuda_fp16.h>

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  int lane = threadIdx.x % 32;
  int n = blockIdx.x * 8 + threadIdx.x / 32;
  int m = blockIdx.y;
  if (n >= N) return;
  float sum = 0.0f;
  for (int k = lane; k < K; k += 32)
    sum += __half2float(x[m * K + k]) * __half2float(w[n * K + k]);
  for (int offset = 16; offset > 0; offset >>= 1)
    sum += __shfl_down_sync(0xffffffff, sum, offset);
  if (lane == 0) y[m * N + n] = sum + bias[n];
}
