// gpt2lab: scratch float sums[M][2][8]
// gpt2lab: scratch zeroed unsigned arrivals[M]
// gpt2lab: launch layernorm<<<(8, M), 128>>>
#include "common/reduce.cuh"

__global__ void layernorm(float* y, volatile float* sums, unsigned* arrivals, const float* x, const float* gain,
                          const float* bias, int C, float epsilon) {
  x += size_t(blockIdx.y) * C;
  y += size_t(blockIdx.y) * C;
  arrivals += blockIdx.y;
  auto row_sum = [&](int round, float value) {
    volatile float* parts = sums + (blockIdx.y * 2 + round) * 8;
    value = block_sum(value);
    if (threadIdx.x == 0) {
      parts[blockIdx.x] = value;
      __threadfence();
      atomicAdd(arrivals, 1);
      while (*(volatile unsigned*)arrivals < 8 * (round + 1)) {
      }
      __threadfence();
    }
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < 8 ? parts[threadIdx.x % 32] : 0.0f);
  };
  int first = blockIdx.x * 128 + threadIdx.x;
  float sum = 0.0f, squares = 0.0f;
  for (int c = first; c < C; c += 1024) {
    sum += x[c];
  }
  float mean = row_sum(0, sum) / C;
  for (int c = first; c < C; c += 1024) {
    squares += (x[c] - mean) * (x[c] - mean);
  }
  float scale = rsqrtf(row_sum(1, squares) / C + epsilon);
  for (int c = first; c < C; c += 1024) {
    y[c] = (x[c] - mean) * scale * gain[c] + bias[c];
  }
  if (threadIdx.x == 0) {
    atomicInc(arrivals, 23);  // the last block to leave sets it back to zero
  }
}
