// A block owns a query: a thread scores whole keys, and then a thread mixes one dimension.
// gpt2lab: attention
// gpt2lab: needs window >= T
// gpt2lab: launch attend<<<(T, H, B), 128, 4 * (T + D)>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, const half* qkv, int T, int H, int D) {
  extern __shared__ float scores[];
  __shared__ float maxima[4];
  float* query = scores + T;
  int t = blockIdx.x, C = H * D;
  const half* head = qkv + blockIdx.z * T * 3 * C + blockIdx.y * D;
  for (int d = threadIdx.x; d < D; d += blockDim.x)
    query[d] = __half2float(head[t * 3 * C + d]) * rsqrtf(D);
  __syncthreads();  // the query is whole
  float largest = -INFINITY;
  for (int j = threadIdx.x; j <= t; j += blockDim.x) {
    float dot = 0.0f;
    for (int d = 0; d < D; d++)
      dot += query[d] * __half2float(head[j * 3 * C + C + d]);
    scores[j] = dot;
    largest = fmaxf(largest, dot);
  }
  for (int mask = 16; mask > 0; mask /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, mask));
  if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = largest;
  __syncthreads();  // the scores and the maxima are written
  largest = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
  for (int d = threadIdx.x; d < D; d += blockDim.x) {
    float mixed = 0.0f, sum = 0.0f;
    for (int j = 0; j <= t; j++) {
      float weight = expf(scores[j] - largest);
      sum += weight;
      mixed += weight * __half2float(head[j * 3 * C + 2 * C + d]);
    }
    y[(blockIdx.z * T + t) * C + blockIdx.y * D + d] = mixed / sum;
  }
}
