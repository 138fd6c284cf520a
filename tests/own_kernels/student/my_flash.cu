// gpt2lab: attention
// gpt2lab: set QUERIES = 64, 32, 128
// gpt2lab: set KEYS = 32, 16
// gpt2lab: define HEAD = D
// gpt2lab: needs D % 2 == 0 and D <= 64
// gpt2lab: launch flash<<<(ceil(T / QUERIES), H, B), QUERIES>>>
// A thread owns one query. Tiles of keys pass through shared memory, and a tile that the window hides is skipped.
#include <cuda_fp16.h>
#include <float.h>

__global__ void flash(half* y, const half* qkv, int H, int T, int window, int sinks) {
  __shared__ half2 keys[KEYS][HEAD / 2];
  __shared__ half2 values[KEYS][HEAD / 2];
  int first = blockIdx.x * QUERIES;
  int t = min(first + int(threadIdx.x), T - 1);
  auto row = [&](int token, int part) {
    return reinterpret_cast<const half2*>(qkv + ((size_t(blockIdx.z) * T + token) * 3 + part) * H * HEAD) +
           blockIdx.y * HEAD / 2;
  };
  float2 q[HEAD / 2];
  float2 mixed[HEAD / 2] = {};
  for (int d = 0; d < HEAD / 2; ++d) {
    q[d] = __half22float2(row(t, 0)[d]);
  }
  float highest = -FLT_MAX;
  float total = 0.0f;
  for (int start = 0; start < min(first + QUERIES, T); start += KEYS) {
    if (start + KEYS <= first - window && start >= sinks) {
      continue;
    }
    __syncthreads();  // the last tile has been read before it is overwritten
    for (int i = threadIdx.x; i < KEYS * HEAD / 2; i += QUERIES) {
      int j = min(start + i / (HEAD / 2), T - 1);
      keys[i / (HEAD / 2)][i % (HEAD / 2)] = row(j, 1)[i % (HEAD / 2)];
      values[i / (HEAD / 2)][i % (HEAD / 2)] = row(j, 2)[i % (HEAD / 2)];
    }
    __syncthreads();  // the tile is whole before anyone reads it
    for (int j = start; j < min(start + KEYS, t + 1); ++j) {
      if (j >= t - window || j < sinks) {
        float score = 0.0f;
        for (int d = 0; d < HEAD / 2; ++d) {
          float2 k = __half22float2(keys[j - start][d]);
          score += q[d].x * k.x + q[d].y * k.y;
        }
        score *= rsqrtf(HEAD);
        float rescale = __expf(highest - fmaxf(highest, score));
        highest = fmaxf(highest, score);
        float weight = __expf(score - highest);
        total = total * rescale + weight;
        for (int d = 0; d < HEAD / 2; ++d) {
          float2 v = __half22float2(values[j - start][d]);
          mixed[d] = {mixed[d].x * rescale + weight * v.x, mixed[d].y * rescale + weight * v.y};
        }
      }
    }
  }
  half2* out = reinterpret_cast<half2*>(y + ((size_t(blockIdx.z) * T + t) * H + blockIdx.y) * HEAD);
  for (int d = 0; d < HEAD / 2 && first + threadIdx.x < T; ++d) {
    out[d] = __floats2half2_rn(mixed[d].x / total, mixed[d].y / total);
  }
}
