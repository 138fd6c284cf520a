// A block owns one row of float32 logits, which it makes from a padded row as the head stored it.
// That row lacks an offset for each `width` columns, unless `width` is 0. A logit that is not finite sets `overflowed`.
#include "common/basics.cuh"

extern "C" __global__ void widen_logits(float* logits, int* overflowed, const Stored* padded, const float* offsets,
                                        const int* rows, int M, int V, int P, int width) {
  size_t row = rows[blockIdx.x];
  for (int v = threadIdx.x; v < V; v += THREADS) {
    float logit = float(padded[row * P + v]) + (width ? offsets[size_t(v / width) * M + row] : 0.0f);
    logits[size_t(blockIdx.x) * V + v] = logit;
    if (!isfinite(logit)) {
      *overflowed = 1;
    }
  }
}
