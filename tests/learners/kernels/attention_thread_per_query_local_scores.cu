// A thread owns a query, and keeps all its scores in an array in local memory.
// gpt2lab: attention
// gpt2lab: needs window >= T and T <= 1024
// gpt2lab: launch attend<<<(ceil(T / 128), H, B), 128>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, const half* qkv, int T, int H, int D) {
  int t = blockIdx.x * blockDim.x + threadIdx.x, C = H * D;
  if (t >= T) return;
  const half* head = qkv + blockIdx.z * T * 3 * C + blockIdx.y * D;
  float scores[1024], largest = -INFINITY, sum = 0.0f;
  for (int j = 0; j <= t; j++) {
    float dot = 0.0f;
    for (int d = 0; d < D; d++)
      dot += __half2float(head[t * 3 * C + d]) * __half2float(head[j * 3 * C + C + d]);
    scores[j] = dot / sqrtf(D);
    largest = fmaxf(largest, scores[j]);
  }
  for (int j = 0; j <= t; j++) {
    scores[j] = expf(scores[j] - largest);
    sum += scores[j];
  }
  for (int d = 0; d < D; d++) {
    float mixed = 0.0f;
    for (int j = 0; j <= t; j++)
      mixed += scores[j] * __half2float(head[j * 3 * C + 2 * C + d]);
    y[(blockIdx.z * T + t) * C + blockIdx.y * D + d] = mixed / sum;
  }
}
