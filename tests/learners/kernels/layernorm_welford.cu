// A warp owns a row, and keeps Welford's running mean, with a division for every element.
// gpt2lab: layernorm
// gpt2lab: needs C >= 32
// gpt2lab: launch layernorm<<<ceil(M / 2), (32, 2)>>>
#include <cuda_fp16.h>

__global__ void layernorm(half* y, const float* x, const float* gain, const float* bias, int M, int C, float epsilon) {
  int m = blockIdx.x * blockDim.y + threadIdx.y;
  if (m >= M) return;
  float count = 0.0f, mean = 0.0f, squares = 0.0f;
  for (int c = threadIdx.x; c < C; c += 32) {
    float value = x[m * C + c], delta = value - mean;
    count += 1.0f;
    mean += delta / count;
    squares += delta * (value - mean);
  }
  for (int mask = 16; mask > 0; mask /= 2) {
    float other_count = __shfl_xor_sync(~0u, count, mask), delta = __shfl_xor_sync(~0u, mean, mask) - mean;
    squares += __shfl_xor_sync(~0u, squares, mask) + delta * delta * count * other_count / (count + other_count);
    count += other_count;
    mean += delta * other_count / count;
  }
  float deviation = sqrtf(squares / C + epsilon);
  for (int c = threadIdx.x; c < C; c += 32)
    y[m * C + c] = (x[m * C + c] - mean) / deviation * gain[c] + bias[c];
}
