// A thread owns one output, and finds its row's maximum and sum all by itself.
// gpt2lab: softmax
// gpt2lab: needs window >= T
// gpt2lab: launch softmax<<<(ceil(T / 128), T, H), 128>>>
#include <cuda_fp16.h>

__global__ void softmax(half* probabilities, const float* scores, int T) {
  int j = blockIdx.x * blockDim.x + threadIdx.x, t = blockIdx.y;
  if (j >= T) return;
  size_t row = ((size_t)blockIdx.z * T + t) * T;
  if (j > t) {
    probabilities[row + j] = 0.0f;
    return;
  }
  float largest = -INFINITY, sum = 0.0f;
  for (int i = 0; i <= t; i++)
    largest = fmaxf(largest, scores[row + i]);
  for (int i = 0; i <= t; i++)
    sum += expf(scores[row + i] - largest);
  probabilities[row + j] = expf(scores[row + j] - largest) / sum;
}
