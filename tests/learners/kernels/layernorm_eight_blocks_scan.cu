// Eight blocks take the rows in turn, and get each total from the end of a prefix sum.
// gpt2lab: layernorm
// gpt2lab: launch layernorm<<<8, 256>>>
#include <cuda_fp16.h>

__device__ float total_by_scan(float value) {
  __shared__ float prefix[256];
  for (int offset = 1; offset <= 256; offset *= 2) {
    __syncthreads();  // nobody still reads the last step
    prefix[threadIdx.x] = value;
    __syncthreads();  // this step is written
    if (threadIdx.x >= offset) value += prefix[threadIdx.x - offset];
  }
  return prefix[255];
}

__global__ void layernorm(half* y, const float* x, const float* gain, const float* bias, int M, int C, float epsilon) {
  for (int m = blockIdx.x; m < M; m += gridDim.x) {
    float sum = 0.0f, squares = 0.0f;
    for (int c = threadIdx.x; c < C; c += 256)
      sum += x[m * C + c];
    float mean = total_by_scan(sum) / C;
    for (int c = threadIdx.x; c < C; c += 256)
      squares += (x[m * C + c] - mean) * (x[m * C + c] - mean);
    float scale = rsqrtf(total_by_scan(squares) / C + epsilon);
    for (int c = threadIdx.x; c < C; c += 256)
      y[m * C + c] = (x[m * C + c] - mean) * scale * gain[c] + bias[c];
  }
}
