// A thread loads eight halves at once, and uses the sigmoid form with fast math.
// gpt2lab: gelu --fast-math
// gpt2lab: needs not exact and N % 8 == 0
// gpt2lab: launch gelu<<<ceil(N / 8 / 256), 256>>>
#include <cuda_fp16.h>

__device__ float activate(float v) {
  return v / (1.0f + __expf(-1.5957691216f * v * (1.0f + 0.044715f * v * v)));
}

__global__ void gelu(half* y, const half* x, size_t N) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N / 8) return;
  uint4 pack = reinterpret_cast<const uint4*>(x)[i];
  half2* pairs = reinterpret_cast<half2*>(&pack);
#pragma unroll
  for (int j = 0; j < 4; j++) {
    float2 v = __half22float2(pairs[j]);
    pairs[j] = __floats2half2_rn(activate(v.x), activate(v.y));
  }
  reinterpret_cast<uint4*>(y)[i] = pack;
}
