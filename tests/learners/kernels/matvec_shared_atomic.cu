// A block owns one output, and every thread adds its partial sum to one shared float.
// gpt2lab: matvec
// gpt2lab: launch matvec<<<(N, M), 128>>>
#include <cuda_fp16.h>

__global__ void matvec(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  __shared__ float total;
  int n = blockIdx.x, m = blockIdx.y;
  if (threadIdx.x == 0) total = bias[n];
  __syncthreads();  // the total is set
  float sum = 0.0f;
  for (int k = threadIdx.x; k < K; k += blockDim.x)
    sum += __half2float(x[m * K + k]) * __half2float(w[n * K + k]);
  atomicAdd(&total, sum);
  __syncthreads();  // everyone has added
  if (threadIdx.x == 0) y[m * N + n] = total;
}
