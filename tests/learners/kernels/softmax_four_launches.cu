// Maximum, exponential, sum and division are a launch each, with the weights in scratch.
// gpt2lab: softmax
// gpt2lab: needs window >= T
// gpt2lab: scratch float maxima[H * T]
// gpt2lab: scratch float sums[H * T]
// gpt2lab: scratch float weights[H * T][T]
// gpt2lab: launch find_maxima<<<H * T, 32>>>
// gpt2lab: launch exponentiate<<<ceil(H * T * T / 256), 256>>>
// gpt2lab: launch find_sums<<<H * T, 32>>>
// gpt2lab: launch divide<<<ceil(H * T * T / 256), 256>>>
#include <cuda_fp16.h>

__global__ void find_maxima(float* maxima, const float* scores, int T) {
  float largest = -INFINITY;
  for (int j = threadIdx.x; j <= blockIdx.x % T; j += 32)
    largest = fmaxf(largest, scores[(size_t)blockIdx.x * T + j]);
  for (int offset = 16; offset > 0; offset /= 2)
    largest = fmaxf(largest, __shfl_down_sync(~0u, largest, offset));
  if (threadIdx.x == 0) maxima[blockIdx.x] = largest;
}

__global__ void exponentiate(float* weights, const float* scores, const float* maxima, int H, int T) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < H * T * T) weights[i] = i % T <= i / T % T ? expf(scores[i] - maxima[i / T]) : 0.0f;
}

__global__ void find_sums(float* sums, const float* weights, int T) {
  float sum = 0.0f;
  for (int j = threadIdx.x; j < T; j += 32)
    sum += weights[(size_t)blockIdx.x * T + j];
  for (int offset = 16; offset > 0; offset /= 2)
    sum += __shfl_down_sync(~0u, sum, offset);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void divide(half* probabilities, const float* weights, const float* sums, int H, int T) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < H * T * T) probabilities[i] = weights[i] / sums[i / T];
}
