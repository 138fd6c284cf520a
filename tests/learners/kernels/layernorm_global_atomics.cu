// Four launches, in two of which every element is added to its row's total with a global atomic.
// gpt2lab: layernorm
// gpt2lab: scratch float sums[M]
// gpt2lab: scratch float squares[M]
// gpt2lab: launch clear<<<ceil(M / 256), 256>>>
// gpt2lab: launch add_values<<<(M, ceil(C / 256)), 256>>>
// gpt2lab: launch add_squares<<<(M, ceil(C / 256)), 256>>>
// gpt2lab: launch normalize<<<(M, ceil(C / 256)), 256>>>
#include <cuda_fp16.h>

__global__ void clear(float* sums, float* squares, int M) {
  int m = blockIdx.x * blockDim.x + threadIdx.x;
  if (m < M) sums[m] = squares[m] = 0.0f;
}

__global__ void add_values(float* sums, const float* x, int C) {
  int m = blockIdx.x, c = blockIdx.y * blockDim.x + threadIdx.x;
  if (c < C) atomicAdd(&sums[m], x[m * C + c]);
}

__global__ void add_squares(float* squares, const float* sums, const float* x, int C) {
  int m = blockIdx.x, c = blockIdx.y * blockDim.x + threadIdx.x;
  if (c >= C) return;
  float centred = x[m * C + c] - sums[m] / C;
  atomicAdd(&squares[m], centred * centred);
}

__global__ void normalize(half* y, const float* x, const float* sums, const float* squares, const float* gain,
                          const float* bias, int C, float epsilon) {
  int m = blockIdx.x, c = blockIdx.y * blockDim.x + threadIdx.x;
  if (c < C) y[m * C + c] = (x[m * C + c] - sums[m] / C) * rsqrtf(squares[m] / C + epsilon) * gain[c] + bias[c];
}
