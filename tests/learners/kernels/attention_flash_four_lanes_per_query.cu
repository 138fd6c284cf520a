// Flash attention on 64 queries a block, with four lanes a query and 32 keys a tile.
// gpt2lab: attention
// gpt2lab: needs window >= T and D % 4 == 0 and D <= 128
// gpt2lab: define HEAD_SIZE = D
// gpt2lab: launch attend<<<(ceil(T / 64), H, B), 256>>>
#include <cuda_fp16.h>

constexpr int PART = HEAD_SIZE / 4;

__global__ void __launch_bounds__(256) attend(half* y, const half* qkv, int T, int H) {
  __shared__ float keys[32][HEAD_SIZE], values[32][HEAD_SIZE];
  int t = blockIdx.x * 64 + threadIdx.x / 4, first = threadIdx.x % 4 * PART, C = H * HEAD_SIZE;
  const half* head = qkv + blockIdx.z * T * 3 * C + blockIdx.y * HEAD_SIZE;
  float query[PART], out[PART] = {}, largest = -INFINITY, sum = 0.0f;
  for (int d = 0; d < PART; d++)
    query[d] = __half2float(head[min(t, T - 1) * 3 * C + first + d]) * rsqrtf(HEAD_SIZE);
  for (int start = 0; start < min(T, (int)blockIdx.x * 64 + 64); start += 32) {
    for (int i = threadIdx.x; i < 32 * HEAD_SIZE; i += 256) {
      int j = i / HEAD_SIZE, d = i % HEAD_SIZE, row = min(start + j, T - 1) * 3 * C;
      keys[j][d] = head[row + C + d];
      values[j][d] = head[row + 2 * C + d];
    }
    __syncthreads();  // the tiles are whole
    float scores[32], before = largest;
#pragma unroll
    for (int j = 0; j < 32; j++) {
      float dot = 0.0f;
      for (int d = 0; d < PART; d++)
        dot += query[d] * keys[j][first + d];
      dot += __shfl_xor_sync(~0u, dot, 1);
      dot += __shfl_xor_sync(~0u, dot, 2);
      scores[j] = start + j <= t ? dot : -INFINITY;
      largest = fmaxf(largest, scores[j]);
    }
    float fade = __expf(before - largest);
    sum *= fade;
    for (int d = 0; d < PART; d++)
      out[d] *= fade;
#pragma unroll
    for (int j = 0; j < 32; j++) {
      float weight = __expf(scores[j] - largest);
      sum += weight;
      for (int d = 0; d < PART; d++)
        out[d] += weight * values[j][first + d];
    }
    __syncthreads();  // nobody still reads them
  }
  if (t < T)
    for (int d = 0; d < PART; d++)
      y[(blockIdx.z * T + t) * C + blockIdx.y * HEAD_SIZE + first + d] = out[d] / sum;
}
