// A block owns a run of THREADS x PER_THREAD tokens of one row, and the last block to finish owns the result.
// New since threshold.cu: with no top-k and no top-p, the draw needs nothing of the row as a whole. Any two tokens can
// be compared by themselves, so each block finds its own best, and the random numbers are drawn on many
// multiprocessors.
#include "common/overflow.cuh"
#include "common/overlap.cuh"
#include "common/random.cuh"
#include "common/reduce.cuh"

// The Gumbel-max trick: the token with the highest logit / temperature - log_noise is the sample.
struct Candidate {
  float logit;
  float log_noise;  // the logarithm of its waiting time; 0 if the choice is greedy
  int token;
};

// Of two that tie, the lower token wins.
__device__ inline Candidate better(Candidate one, Candidate other, float inverse_temperature) {
  float margin = (other.logit - one.logit) * inverse_temperature - (other.log_noise - one.log_noise);
  return margin > 0.0f || (margin == 0.0f && other.token < one.token) ? other : one;
}

__device__ inline Candidate best_of_warp(Candidate best, float inverse_temperature) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    Candidate other = {__shfl_xor_sync(ALL_LANES, best.logit, distance),
                       __shfl_xor_sync(ALL_LANES, best.log_noise, distance),
                       __shfl_xor_sync(ALL_LANES, best.token, distance)};
    best = better(best, other, inverse_temperature);
  }
  return best;
}

// One warp finds the best of a list. The list is volatile, so that no stale copy is read from L1.
__device__ inline Candidate best_of_list(const volatile Candidate* list, int count, float inverse_temperature) {
  Candidate best = {MINUS_INFINITY, 0.0f, 0};
  for (int i = threadIdx.x; i < count; i += 32) {
    best = better(best, {list[i].logit, list[i].log_noise, list[i].token}, inverse_temperature);
  }
  return best_of_warp(best, inverse_temperature);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* tokens, int* positions, Candidate* block_bests, unsigned* arrivals, const float* logits, int S, int V,
           int P, bool greedy, float inverse_temperature, Seed seed) {
  static_assert(THREADS % 32 == 0, "whole warps shuffle");
  __shared__ Candidate of_warp[THREADS / 32];
  size_t b = blockIdx.x;
  wait_for_previous_kernel();
  int position = positions[b] + 1;

  // Past the end of the row its last token repeats, which changes nothing.
  Candidate candidates[PER_THREAD];
#pragma unroll
  for (int slot = 0; slot < PER_THREAD; ++slot) {
    int token = min((blockIdx.y * PER_THREAD + slot) * THREADS + threadIdx.x, V - 1);
    candidates[slot] = {nan_as_infinity(logits[b * P + token]), 0.0f, token};
  }
  if (!greedy) {
#pragma unroll
    for (Candidate& candidate : candidates) {
      candidate.log_noise = logf(waiting_time(seed_of_row(seed, b), position, candidate.token));
    }
  }
  Candidate best = candidates[0];
#pragma unroll
  for (int slot = 1; slot < PER_THREAD; ++slot) {
    best = better(best, candidates[slot], inverse_temperature);
  }
  best = best_of_warp(best, inverse_temperature);
  if (threadIdx.x % 32 == 0) {
    of_warp[threadIdx.x / 32] = best;
  }
  __syncthreads();  // every warp's best is there before they are compared
  if (threadIdx.x >= 32) {
    return;
  }
  best = best_of_list(of_warp, THREADS / 32, inverse_temperature);

  bool last = false;
  if (threadIdx.x == 0) {
    block_bests[b * gridDim.y + blockIdx.y] = best;
    __threadfence();  // other blocks see this block's best before it is counted
    last = atomicInc(arrivals + b, gridDim.y - 1) == gridDim.y - 1;  // it wraps to 0, ready for the next launch
  }
  if (__any_sync(ALL_LANES, last)) {
    __threadfence();
    best = best_of_list(block_bests + b * gridDim.y, gridDim.y, inverse_temperature);
    if (threadIdx.x == 0 && position < S) {
      tokens[b * S + position] = best.token;
      if (isfinite(best.logit)) {  // a row that has overflowed keeps its position, which is how the host finds out
        positions[b] = position;
      }
    }
  }
}
