// A warp owns a query and a lane two dimensions, with five shuffles for every key.
// gpt2lab: attention
// gpt2lab: needs D == 64
// gpt2lab: launch attend<<<(ceil(T / 8), H, B), (32, 8)>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, const half* qkv, int T, int H, int window, int sinks) {
  int t = blockIdx.x * 8 + threadIdx.y, pairs = H * 32;
  if (t >= T) return;
  const half2* mine = (const half2*)qkv + blockIdx.z * T * 3 * pairs + blockIdx.y * 32 + threadIdx.x;
  float2 query = __half22float2(mine[t * 3 * pairs]), out = {0.0f, 0.0f};
  float largest = -INFINITY, sum = 0.0f;
  for (int j = 0; j <= t; j++) {
    if (j < t - window && j >= sinks) continue;
    float2 key = __half22float2(mine[(j * 3 + 1) * pairs]), value = __half22float2(mine[(j * 3 + 2) * pairs]);
    float score = (query.x * key.x + query.y * key.y) * 0.125f;
    for (int mask = 16; mask > 0; mask /= 2)
      score += __shfl_xor_sync(~0u, score, mask);
    float next = fmaxf(largest, score), fade = __expf(largest - next), weight = __expf(score - next);
    sum = sum * fade + weight;
    out = make_float2(out.x * fade + weight * value.x, out.y * fade + weight * value.y);
    largest = next;
  }
  ((half2*)y)[(blockIdx.z * T + t) * pairs + blockIdx.y * 32 + threadIdx.x] =
      __floats2half2_rn(out.x / sum, out.y / sum);
}
