// A thread owns one logit. This runs before a sampler that may not expect an overflow, and hides it from that sampler.
// `limits` keeps each row's first position with such logits, so that the host takes no token after it.
#include "common/basics.cuh"
#include "common/overlap.cuh"

extern "C" __global__ void guard_logits(float* logits, int* limits, const int* positions, int V, int P) {
  wait_for_previous_kernel();
  size_t b = blockIdx.x;
  int token = blockIdx.y * blockDim.x + threadIdx.x;
  if (token < V && !isfinite(logits[b * P + token])) {
    logits[b * P + token] = 0.0f;
    atomicMin(limits + b, positions[b]);
  }
}
