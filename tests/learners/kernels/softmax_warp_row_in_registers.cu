// A warp reads its row once into registers, 32 scores a lane, and reduces with shuffles.
// gpt2lab: softmax
// gpt2lab: needs window >= T and T <= 1024
// gpt2lab: launch softmax<<<ceil(H * T / 4), 128>>>
#include <cuda_fp16.h>

__global__ void softmax(half* probabilities, const float* scores, int H, int T) {
  int row = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= H * T) return;
  int t = row % T;
  float mine[32], largest = -INFINITY, sum = 0.0f;
#pragma unroll
  for (int i = 0; i < 32; i++) {
    mine[i] = i * 32 + lane <= t ? scores[(size_t)row * T + i * 32 + lane] : -INFINITY;
    largest = fmaxf(largest, mine[i]);
  }
  for (int mask = 16; mask > 0; mask /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, mask));
#pragma unroll
  for (int i = 0; i < 32; i++) {
    mine[i] = __expf(mine[i] - largest);
    sum += mine[i];
  }
  for (int mask = 16; mask > 0; mask /= 2)
    sum += __shfl_xor_sync(0xffffffff, sum, mask);
  float scale = 1.0f / sum;
#pragma unroll
  for (int i = 0; i < 32; i++)
    if (i * 32 + lane < T) probabilities[(size_t)row * T + i * 32 + lane] = mine[i] * scale;
}
