// The repetition penalty: a token that a row already holds has its logit divided by the penalty, or multiplied if it
// is negative. A block owns a stretch of one row's logits. It copies them, and then looks through the row's tokens for
// those in its stretch. A token that occurs twice is written twice with one value, so it is penalized once.
#include "common/basics.cuh"
#include "common/overlap.cuh"

constexpr int STRETCH = 2048;
constexpr float LARGEST = 1e30f;  // a sampler would take an infinite logit for an overflow

extern "C" __global__ void penalize(float* penalized, const float* logits, const int* tokens, const int* positions,
                                    int S, int P, float penalty) {
  wait_for_previous_kernel();
  size_t b = blockIdx.x;
  int first = blockIdx.y * STRETCH;
  int end = min(first + STRETCH, P);
  for (int token = first + threadIdx.x; token < end; token += blockDim.x) {
    penalized[b * P + token] = logits[b * P + token];
  }
  __syncthreads();  // the copy is done before any of it is overwritten
  for (int position = threadIdx.x; position <= positions[b]; position += blockDim.x) {
    int token = tokens[b * S + position];
    if (first <= token && token < end && isfinite(logits[b * P + token])) {
      float logit = logits[b * P + token];
      penalized[b * P + token] = logit < 0.0f ? fmaxf(logit * penalty, -LARGEST) : fminf(logit / penalty, LARGEST);
    }
  }
}
