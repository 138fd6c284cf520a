// gpt2lab: decode_attention
// gpt2lab: set THREADS = 128, 64, 256
// gpt2lab: needs T == 1 and D <= THREADS
// gpt2lab: launch attend<<<(H, B), THREADS, 4 * S>>>
// A block owns one head of one row. A thread scores every THREADS-th key, and then mixes one dimension.
#include <cuda_fp16.h>

#include "warp.cuh"

__global__ void attend(half* y, half* keys, half* values, const half* qkv, const int* starts, int S, int H, int D,
                       int window, int sinks) {
  extern __shared__ float scores[];
  int p = starts[blockIdx.y];
  size_t head = size_t(blockIdx.y) * H + blockIdx.x;
  keys += head * S * D;
  values += head * S * D;
  qkv += (size_t(blockIdx.y) * 3 * H + blockIdx.x) * D;
  if (threadIdx.x < D) {
    keys[p * D + threadIdx.x] = qkv[H * D + threadIdx.x];
    values[p * D + threadIdx.x] = qkv[2 * H * D + threadIdx.x];
  }
  __syncthreads();  // the new token is in the cache before anyone reads it
  for (int j = threadIdx.x; j <= p; j += THREADS) {
    float score = 0.0f;
    for (int d = 0; d < D; ++d) {
      score += float(qkv[d]) * float(keys[j * D + d]);
    }
    scores[j] = j >= p - window || j < sinks ? score * rsqrtf(D) : -INFINITY;
  }
  __syncthreads();  // every score is there before each warp finds their maximum and their sum
  float highest = -INFINITY;
  float total = 0.0f;
  for (int j = threadIdx.x % 32; j <= p; j += 32) {
    highest = fmaxf(highest, scores[j]);
  }
  highest = max_over_warp(highest);
  for (int j = threadIdx.x % 32; j <= p; j += 32) {
    total += __expf(scores[j] - highest);
  }
  total = sum_over_warp(total);
  if (threadIdx.x < D) {
    float mixed = 0.0f;
    for (int j = 0; j <= p; ++j) {
      mixed += __expf(scores[j] - highest) * float(values[j * D + threadIdx.x]);
    }
    y[head * D + threadIdx.x] = half(mixed / total);
  }
}
