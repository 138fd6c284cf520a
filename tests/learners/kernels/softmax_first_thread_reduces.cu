// A block copies its row to shared memory, where thread 0 alone finds the maximum and the sum.
// gpt2lab: softmax
// gpt2lab: needs window >= T
// gpt2lab: launch softmax<<<H * T, 256, 4 * T>>>
#include <cuda_fp16.h>

__global__ void softmax(half* probabilities, const float* scores, int T) {
  extern __shared__ float row[];
  __shared__ float largest, total;
  int seen = blockIdx.x % T + 1;
  size_t first = (size_t)blockIdx.x * T;
  for (int j = threadIdx.x; j < seen; j += blockDim.x)
    row[j] = scores[first + j];
  __syncthreads();  // the row is whole
  if (threadIdx.x == 0) {
    float most = row[0], sum = 0.0f;
    for (int j = 1; j < seen; j++)
      most = fmaxf(most, row[j]);
    for (int j = 0; j < seen; j++)
      sum += expf(row[j] - most);
    largest = most;
    total = sum;
  }
  __syncthreads();  // the statistics are written
  for (int j = threadIdx.x; j < T; j += blockDim.x)
    probabilities[first + j] = j < seen ? expf(row[j] - largest) / total : 0.0f;
}
