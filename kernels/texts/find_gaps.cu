// A block owns one row of P logits, of which the first V are real. The gap is how far its target lies below the best.
#include "common/reduce.cuh"

extern "C" __global__ void find_gaps(float* gaps, const float* logits, const int* targets, int V, int P) {
  logits += size_t(blockIdx.x) * P;
  float largest = MINUS_INFINITY;
  for (int v = threadIdx.x; v < V; v += THREADS) {
    largest = fmaxf(largest, logits[v]);
  }
  largest = block_max(largest);
  if (threadIdx.x == 0) {
    gaps[blockIdx.x] = largest - logits[targets[blockIdx.x]];
  }
}
