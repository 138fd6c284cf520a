// A thread owns a key, and adds its weighted value to the output with shared atomics.
// gpt2lab: decode_attention
// gpt2lab: needs T == 1 and window >= S and S <= 1024 and D <= 128
// gpt2lab: launch attend<<<(H, B), S>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, half* keys, half* values, const half* qkv, const int* starts, int S, int H, int D) {
  __shared__ float scores[1024], out[128], sum;
  int h = blockIdx.x, b = blockIdx.y, j = threadIdx.x, p = starts[b];
  const half* query = qkv + (b * 3 * H + h) * D;
  keys += (size_t)(b * H + h) * S * D;
  values += (size_t)(b * H + h) * S * D;
  for (int d = j; d < D; d += blockDim.x) {
    keys[p * D + d] = query[H * D + d];
    values[p * D + d] = query[2 * H * D + d];
    out[d] = 0.0f;
  }
  if (j == 0) sum = 0.0f;
  __syncthreads();  // the new token is in the cache
  if (j <= p) {
    float dot = 0.0f;
    for (int d = 0; d < D; d++)
      dot += __half2float(query[d]) * __half2float(keys[j * D + d]);
    scores[j] = dot * rsqrtf(D);
  }
  __syncthreads();  // the scores are written
  if (j <= p) {
    float largest = -INFINITY;
    for (int i = 0; i <= p; i++)
      largest = fmaxf(largest, scores[i]);
    float weight = expf(scores[j] - largest);
    atomicAdd(&sum, weight);
    for (int d = 0; d < D; d++)
      atomicAdd(&out[d], weight * __half2float(values[j * D + d]));
  }
  __syncthreads();  // everyone has added
  for (int d = j; d < D; d += blockDim.x)
    y[(b * H + h) * D + d] = out[d] / sum;
}
