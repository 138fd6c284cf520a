// A row gets a block of one thread, which keeps a private copy of it in local memory.
// gpt2lab: layernorm
// gpt2lab: needs C <= 1600
// gpt2lab: launch layernorm<<<M, 1>>>
#include <cuda_fp16.h>

__global__ void layernorm(half* y, const float* x, const float* gain, const float* bias, int C, float epsilon) {
  float row[1600];
  float sum = 0.0f, squares = 0.0f;
  for (int c = 0; c < C; c++) {
    row[c] = x[blockIdx.x * C + c];
    sum += row[c];
  }
  float mean = sum / C;
  for (int c = 0; c < C; c++)
    squares += (row[c] - mean) * (row[c] - mean);
  float scale = rsqrtf(squares / C + epsilon);
  for (int c = 0; c < C; c++)
    y[blockIdx.x * C + c] = (row[c] - mean) * scale * gain[c] + bias[c];
}
