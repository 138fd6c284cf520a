// A block owns a run of THREADS x PER_THREAD tokens of one row, and the last block to finish owns the result.
// New since threshold.cu: with no top-k and no top-p, the race needs nothing of the row as a whole. Any two tokens can
// be compared by themselves, so it runs in heats, and a row's random numbers are drawn on many multiprocessors.
#include "common/overflow.cuh"
#include "common/overlap.cuh"
#include "common/random.cuh"
#include "common/reduce.cuh"

// A token arrives at waiting_time / exp(logit / temperature). Logarithms keep that within a float's range.
struct Runner {
  float logit;
  float delay;  // the logarithm of its waiting time; 0 if the choice is greedy
  int token;
};

// Of two that arrive together, the lower token wins.
__device__ inline Runner winner(Runner one, Runner other, float inverse_temperature) {
  float lead = (other.logit - one.logit) * inverse_temperature - (other.delay - one.delay);
  return lead > 0.0f || (lead == 0.0f && other.token < one.token) ? other : one;
}

__device__ inline Runner warp_winner(Runner best, float inverse_temperature) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    Runner other = {__shfl_xor_sync(ALL_LANES, best.logit, distance), __shfl_xor_sync(ALL_LANES, best.delay, distance),
                    __shfl_xor_sync(ALL_LANES, best.token, distance)};
    best = winner(best, other, inverse_temperature);
  }
  return best;
}

// The winner of a list, found by one warp. It is volatile, so that no stale copy is read from L1.
__device__ inline Runner list_winner(const volatile Runner* list, int count, float inverse_temperature) {
  Runner best = {MINUS_INFINITY, 0.0f, 0};
  for (int i = threadIdx.x; i < count; i += 32) {
    best = winner(best, {list[i].logit, list[i].delay, list[i].token}, inverse_temperature);
  }
  return warp_winner(best, inverse_temperature);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* tokens, int* positions, Runner* heats, unsigned* arrivals, const float* logits, int S, int V, int P,
           bool greedy, float inverse_temperature, unsigned long long seed) {
  static_assert(THREADS % 32 == 0, "whole warps shuffle");
  __shared__ Runner of_warp[THREADS / 32];
  size_t b = blockIdx.x;
  wait_for_previous_kernel();
  int position = positions[b] + 1;

  // Past the end of the row its last token runs again, which changes nothing.
  Runner runners[PER_THREAD];
#pragma unroll
  for (int slot = 0; slot < PER_THREAD; ++slot) {
    int token = min((blockIdx.y * PER_THREAD + slot) * THREADS + threadIdx.x, V - 1);
    runners[slot] = {nan_as_infinity(logits[b * P + token]), 0.0f, token};
  }
  if (!greedy) {
#pragma unroll
    for (Runner& runner : runners) {
      runner.delay = logf(waiting_time(seed + b, position, runner.token));
    }
  }
  Runner best = runners[0];
#pragma unroll
  for (int slot = 1; slot < PER_THREAD; ++slot) {
    best = winner(best, runners[slot], inverse_temperature);
  }
  best = warp_winner(best, inverse_temperature);
  if (threadIdx.x % 32 == 0) {
    of_warp[threadIdx.x / 32] = best;
  }
  __syncthreads();  // every warp's winner is there before they race
  if (threadIdx.x >= 32) {
    return;
  }
  best = list_winner(of_warp, THREADS / 32, inverse_temperature);

  bool last = false;
  if (threadIdx.x == 0) {
    heats[b * gridDim.y + blockIdx.y] = best;
    __threadfence();  // the winner is visible to other blocks before this one is counted
    last = atomicInc(arrivals + b, gridDim.y - 1) == gridDim.y - 1;  // it wraps to 0, ready for the next launch
  }
  if (__any_sync(ALL_LANES, last)) {
    __threadfence();
    best = list_winner(heats + b * gridDim.y, gridDim.y, inverse_temperature);
    if (threadIdx.x == 0 && position < S) {
      tokens[b * S + position] = best.token;
      if (isfinite(best.logit)) {  // a row that has overflowed keeps its position, which is how the host finds out
        positions[b] = position;
      }
    }
  }
}
