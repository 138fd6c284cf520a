// One thread does a whole head, with its output in an array in local memory.
// gpt2lab: decode_attention
// gpt2lab: needs T == 1 and window >= S and D <= 128
// gpt2lab: launch attend<<<B, H>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, half* keys, half* values, const half* qkv, const int* starts, int S, int H, int D) {
  int b = blockIdx.x, h = threadIdx.x, p = starts[b];
  const half* query = qkv + (b * 3 * H + h) * D;
  keys += (size_t)(b * H + h) * S * D;
  values += (size_t)(b * H + h) * S * D;
  float out[128], largest = -INFINITY, sum = 0.0f;
  for (int d = 0; d < D; d++) {
    keys[p * D + d] = query[H * D + d];
    values[p * D + d] = query[2 * H * D + d];
    out[d] = 0.0f;
  }
  for (int j = 0; j <= p; j++) {
    float score = 0.0f;
    for (int d = 0; d < D; d++)
      score += __half2float(query[d]) * __half2float(keys[j * D + d]);
    score /= sqrtf(D);
    float next = fmaxf(largest, score), fade = expf(largest - next), weight = expf(score - next);
    for (int d = 0; d < D; d++)
      out[d] = out[d] * fade + weight * __half2float(values[j * D + d]);
    sum = sum * fade + weight;
    largest = next;
  }
  for (int d = 0; d < D; d++)
    y[(b * H + h) * D + d] = out[d] / sum;
}
