// A block owns a whole head, and its eight warps take rows in turn with a running maximum.
// gpt2lab: softmax
// gpt2lab: needs window >= T
// gpt2lab: launch softmax<<<H, (32, 8)>>>
#include <cuda_fp16.h>

__global__ void softmax(half* probabilities, const float* scores, int T) {
  for (int t = threadIdx.y; t < T; t += blockDim.y) {
    size_t first = ((size_t)blockIdx.x * T + t) * T;
    float largest = -1e30f, sum = 0.0f;
    for (int j = threadIdx.x; j <= t; j += 32) {
      float score = scores[first + j];
      if (score > largest) {
        sum *= expf(largest - score);
        largest = score;
      }
      sum += expf(score - largest);
    }
    for (int mask = 16; mask > 0; mask /= 2) {
      float other = __shfl_xor_sync(~0u, largest, mask), other_sum = __shfl_xor_sync(~0u, sum, mask);
      float both = fmaxf(largest, other);
      sum = sum * expf(largest - both) + other_sum * expf(other - both);
      largest = both;
    }
    for (int j = threadIdx.x; j < T; j += 32)
      probabilities[first + j] = j <= t ? expf(scores[first + j] - largest) / sum : 0.0f;
  }
}
