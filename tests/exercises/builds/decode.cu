// gpt2lab: set PARTS = 32
// gpt2lab: scratch float parts[B * T][H][PARTS][D + 2]
// gpt2lab: launch attend<<<(B * T, H, PARTS), 32>>>
// gpt2lab: launch merge<<<B * T * H, D>>>
#include "common/mask.cuh"
#include "common/reduce.cuh"

// A warp takes every PARTS-th visible key of one head. A lane owns two dimensions.
__global__ void attend(float* parts, half2* keys, half2* values, const half2* qkv, const int* starts, int T, int S,
                       int H, int D, int window, int sinks) {
  int b = blockIdx.x / T, t = blockIdx.x % T, start = starts[b], pairs = D / 2, lane = threadIdx.x % pairs;
  size_t head = size_t(b * H + blockIdx.y) * S * pairs + lane;
  auto fresh = [&](int token, int which) {
    return qkv[(size_t(b * T + token) * 3 + which) * H * pairs + blockIdx.y * pairs + lane];
  };
  bool owns = threadIdx.x < pairs;
  if (blockIdx.z == 0 && owns) {
    keys[head + (start + t) * pairs] = fresh(t, 1);
    values[head + (start + t) * pairs] = fresh(t, 2);
  }
  float2 q = __half22float2(fresh(t, 0)), out = {};
  float top = -1e30f, sum = 0.0f;
  VisibleKeys seen(start + t, window, sinks);
  for (int i = blockIdx.z; i < seen.count; i += PARTS) {
    int at = seen[i];
    float2 k = __half22float2(at < start ? keys[head + at * pairs] : fresh(at - start, 1));
    float2 v = __half22float2(at < start ? values[head + at * pairs] : fresh(at - start, 2));
    float score = warp_sum(owns ? q.x * k.x + q.y * k.y : 0.0f) * rsqrtf(D);
    float higher = fmaxf(top, score), kept = expf(top - higher), weight = expf(score - higher);
    top = higher;
    sum = sum * kept + weight;
    out = {out.x * kept + weight * v.x, out.y * kept + weight * v.y};
  }
  float* part = parts + (size_t(blockIdx.x * H + blockIdx.y) * PARTS + blockIdx.z) * (D + 2);
  if (owns) {
    part[2 * lane] = out.x;
    part[2 * lane + 1] = out.y;
  }
  if (threadIdx.x == 0) {
    part[D] = top;
    part[D + 1] = sum;
  }
}

__global__ void merge(half* y, const float* parts, int D) {
  parts += size_t(blockIdx.x) * PARTS * (D + 2);
  float top = -1e30f, sum = 0.0f, out = 0.0f;
  for (int i = 0; i < PARTS; ++i) {
    top = fmaxf(top, parts[i * (D + 2) + D]);
  }
  for (int i = 0; i < PARTS; ++i, parts += D + 2) {
    sum += expf(parts[D] - top) * parts[D + 1];
    out += expf(parts[D] - top) * parts[threadIdx.x];
  }
  y[size_t(blockIdx.x) * D + threadIdx.x] = half(out / sum);
}
