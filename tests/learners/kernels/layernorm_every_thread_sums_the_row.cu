// A thread owns one output, and finds its row's mean and variance all by itself.
// gpt2lab: layernorm
// gpt2lab: launch layernorm<<<ceil(M * C / 256), 256>>>
#include <cuda_fp16.h>

__global__ void layernorm(half* y, const float* x, const float* gain, const float* bias, int M, int C, float epsilon) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= M * C) return;
  const float* row = x + i / C * C;
  float mean = 0.0f, variance = 0.0f;
  for (int c = 0; c < C; c++)
    mean += row[c];
  mean /= C;
  for (int c = 0; c < C; c++)
    variance += (row[c] - mean) * (row[c] - mean);
  y[i] = (x[i] - mean) / sqrtf(variance / C + epsilon) * gain[i % C] + bias[i % C];
}
