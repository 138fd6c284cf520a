// A grid-stride loop with a fixed grid of 16 blocks, which leaves most of the GPU idle.
// gpt2lab: gelu
// gpt2lab: needs not exact
// gpt2lab: launch gelu<<<16, 256>>>
#include <cuda_fp16.h>

__global__ void gelu(half* y, const half* x, size_t N) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < N; i += gridDim.x * blockDim.x) {
    float v = __half2float(x[i]);
    float cube = v * v * v;
    y[i] = __float2half(0.5f * v * (1.0f + tanhf(0.7978845608f * (v + 0.044715f * cube))));
  }
}
