// A thread owns one element, and the formula is copied with double constants, pow and tanh.
// gpt2lab: gelu
// gpt2lab: needs not exact
// gpt2lab: launch gelu<<<ceil(N / 256), 256>>>
#include <cuda_fp16.h>

__global__ void gelu(half* y, const half* x, size_t N) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < N) {
    double v = __half2float(x[i]);
    y[i] = __float2half(0.5 * v * (1.0 + tanh(sqrt(2.0 / 3.141592653589793) * (v + 0.044715 * pow(v, 3.0)))));
  }
}
