// Sixteen warps take a head's keys in turn with running softmaxes, which warp 0 merges.
// gpt2lab: decode_attention
// gpt2lab: needs T == 1 and window >= S and D == 64
// gpt2lab: launch attend<<<(H, B), (32, 16)>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, half* keys, half* values, const half* qkv, const int* starts, int S, int H) {
  __shared__ float maxima[16], sums[16];
  __shared__ float2 outs[16][32];
  int lane = threadIdx.x, warp = threadIdx.y, head = blockIdx.y * H + blockIdx.x, p = starts[blockIdx.y];
  const half2* token = (const half2*)qkv + (blockIdx.y * 3 * H + blockIdx.x) * 32 + lane;
  half2* my_keys = (half2*)keys + (size_t)head * S * 32 + lane;
  half2* my_values = (half2*)values + (size_t)head * S * 32 + lane;
  if (warp == p % 16) {  // the only warp that reads the new token
    my_keys[p * 32] = token[H * 32];
    my_values[p * 32] = token[2 * H * 32];
  }
  float2 query = __half22float2(token[0]), out = {0.0f, 0.0f};
  float largest = -1e30f, sum = 0.0f;
  for (int j = warp; j <= p; j += 16) {
    float2 key = __half22float2(my_keys[j * 32]), value = __half22float2(my_values[j * 32]);
    float score = (query.x * key.x + query.y * key.y) * 0.125f;
    for (int mask = 16; mask > 0; mask /= 2)
      score += __shfl_xor_sync(~0u, score, mask);
    float next = fmaxf(largest, score), fade = __expf(largest - next), weight = __expf(score - next);
    out = make_float2(out.x * fade + weight * value.x, out.y * fade + weight * value.y);
    sum = sum * fade + weight;
    largest = next;
  }
  outs[warp][lane] = out;
  if (lane == 0) {
    maxima[warp] = largest;
    sums[warp] = sum;
  }
  __syncthreads();  // every warp's part is written
  if (warp != 0) return;
  for (int i = 1; i < 16; i++)
    largest = fmaxf(largest, maxima[i]);
  out.x = out.y = sum = 0.0f;
  for (int i = 0; i < 16; i++) {
    float fade = __expf(maxima[i] - largest);
    sum += fade * sums[i];
    out = make_float2(out.x + fade * outs[i][lane].x, out.y + fade * outs[i][lane].y);
  }
  ((half2*)y)[head * 32 + lane] = __floats2half2_rn(out.x / sum, out.y / sum);
}
