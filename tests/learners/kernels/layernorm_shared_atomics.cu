// A block owns a row, and every element is added to one shared float with an atomic, twice.
// gpt2lab: layernorm
// gpt2lab: launch layernorm<<<M, 256>>>
#include <cuda_fp16.h>

__global__ void layernorm(half* y, const float* x, const float* gain, const float* bias, int C, float epsilon) {
  __shared__ float sum, squares;
  const float* row = x + blockIdx.x * C;
  if (threadIdx.x == 0) sum = squares = 0.0f;
  __syncthreads();  // the totals are clear
  for (int c = threadIdx.x; c < C; c += blockDim.x)
    atomicAdd(&sum, row[c]);
  __syncthreads();  // the sum is whole
  float mean = sum / C;
  for (int c = threadIdx.x; c < C; c += blockDim.x)
    atomicAdd(&squares, (row[c] - mean) * (row[c] - mean));
  __syncthreads();  // the squares are whole
  float scale = rsqrtf(squares / C + epsilon);
  for (int c = threadIdx.x; c < C; c += blockDim.x)
    y[blockIdx.x * C + c] = (row[c] - mean) * scale * gain[c] + bias[c];
}
