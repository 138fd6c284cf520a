// A block owns one head of one new token. First a thread scores one key; then a thread mixes one dimension.
// At batch 1 that is 12 blocks, and each thread's loop waits for memory again and again.
#include "common/mask.cuh"
#include "decode_attention/cache.cuh"

extern "C" __global__ void decode_attention(Real* y, Real* keys, Real* values, const Real* qkv, const int* starts,
                                            int T, int S, int H, int D, int window, int sinks) {
  extern __shared__ float scores[];
  Head head(keys, values, qkv, starts, T, S, H, D);
  VisibleKeys visible(head.position, window, sinks);
  head.append();

  for (int i = threadIdx.x; i < visible.count; i += THREADS) {
    const Real* key = head.key(visible[i]);
    float sum = 0.0f;
    for (int d = 0; d < D; ++d) {
      sum += float(head.query[d]) * float(key[d]);
    }
    scores[i] = sum / sqrtf(D);
  }
  __syncthreads();  // every score is there before anyone reads them all

  for (int d = threadIdx.x; d < D; d += THREADS) {
    float maximum = MINUS_INFINITY;
    for (int i = 0; i < visible.count; ++i) {
      maximum = fmaxf(maximum, scores[i]);
    }
    float sum = 0.0f;
    float weighted = 0.0f;
    for (int i = 0; i < visible.count; ++i) {
      float weight = expf(scores[i] - maximum);
      sum += weight;
      weighted += weight * float(head.value(visible[i])[d]);
    }
    y[(size_t(blockIdx.x) * H + blockIdx.y) * D + d] = Real(weighted / sum);
  }
}
