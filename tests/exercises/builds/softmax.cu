// gpt2lab: launch softmax<<<H * T, 32>>>
#include "common/mask.cuh"

__global__ void softmax(float* probabilities, const float* scores, int T, int window, int sinks) {
  int query = blockIdx.x % T;
  size_t start = size_t(blockIdx.x) * T;
  float top = -1e30f;
  float sum = 0.0f;
  auto join = [&](float other_top, float other_sum) {
    float higher = fmaxf(top, other_top);
    sum = sum * expf(top - higher) + other_sum * expf(other_top - higher);
    top = higher;
  };
  for (int key = threadIdx.x; key <= query; key += 32) {
    if (is_visible(key, query, window, sinks)) {
      join(scores[start + key], 1.0f);
    }
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    join(__shfl_xor_sync(~0u, top, distance), __shfl_xor_sync(~0u, sum, distance));
  }
  for (int key = threadIdx.x; key < T; key += 32) {
    probabilities[start + key] = is_visible(key, query, window, sinks) ? expf(scores[start + key] - top) / sum : 0.0f;
  }
}
