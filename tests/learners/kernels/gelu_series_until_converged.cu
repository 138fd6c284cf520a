// Sums the series of exp until its terms are small, so the lanes of a warp loop unequally.
// gpt2lab: gelu
// gpt2lab: needs not exact
// gpt2lab: launch gelu<<<ceil(N / 128), 128>>>
#include <cuda_fp16.h>

__device__ float exp_of_positive(float z) {
  float sum = 1.0f, term = 1.0f;
  for (int n = 1; term > 1e-6f * sum; n++) {
    term *= z / n;
    sum += term;
  }
  return sum;
}

__global__ void gelu(half* y, const half* x, size_t N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N) return;
  float v = __half2float(x[i]);
  float z = 1.5957691216f * (v + 0.044715f * v * v * v);
  if (z > 20.0f) {
    y[i] = x[i];
  } else if (z < -20.0f) {
    y[i] = __float2half(0.0f);
  } else if (z >= 0.0f) {
    y[i] = __float2half(v - v / (1.0f + exp_of_positive(z)));
  } else {
    y[i] = __float2half(v / (1.0f + exp_of_positive(-z)));
  }
}
