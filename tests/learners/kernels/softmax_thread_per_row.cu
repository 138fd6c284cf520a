// A thread walks its row three times: for the maximum, the sum and the output.
// gpt2lab: softmax
// gpt2lab: needs window >= T
// gpt2lab: launch softmax<<<ceil(H * T / 256), 256>>>
#include <cuda_fp16.h>

__global__ void softmax(half* probabilities, const float* scores, int H, int T) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= H * T) return;
  int t = row % T;
  const float* in = scores + (size_t)row * T;
  float largest = -INFINITY, sum = 0.0f;
  for (int j = 0; j <= t; j++)
    largest = fmaxf(largest, in[j]);
  for (int j = 0; j <= t; j++)
    sum += expf(in[j] - largest);
  for (int j = 0; j < T; j++)
    probabilities[(size_t)row * T + j] = j <= t ? expf(in[j] - largest) / sum : 0.0f;
}
