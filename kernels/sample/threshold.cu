// A block owns one row.
// New since argmax.cu: temperature, top-k and top-p. Sorting 50,257 logits is slow, and not needed: each cut is a
// threshold, which bisection finds. The draw is an argmax again, by the Gumbel-max trick: divide each token's weight by
// an exponential random number, its waiting time, and the largest quotient has exactly the right distribution.
#include "common/overlap.cuh"
#include "common/random.cuh"
#include "sample/row.cuh"

// Floats as unsigned integers in the same order, so that bisection can fix one bit at a time.
__device__ inline float from_ordered(unsigned bits) {
  return __uint_as_float(bits & 0x80000000 ? bits ^ 0x80000000 : ~bits);
}

// The highest threshold at which the values that reach it amount to `goal`: by their count, or else by their sum.
template <bool BY_COUNT>
__device__ inline float find_threshold(const Row& row, float goal) {
  unsigned bits = 0;
  for (unsigned bit = 0x80000000; bit != 0; bit /= 2) {
    float threshold = from_ordered(bits | bit);
    float amount = 0.0f;
#pragma unroll
    for (float value : row) {
      if (value >= threshold) {
        amount += BY_COUNT ? 1.0f : value;
      }
    }
    amount = block_sum(amount);
    if (amount >= goal) {
      bits |= bit;
    }
    if (BY_COUNT && amount == goal) {
      break;
    }
  }
  return from_ordered(bits);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* tokens, int* positions, const float* logits, int S, int V, int P, float inverse_temperature, int top_k,
           float top_p, Seed seed) {
  wait_for_previous_kernel();
  Row row;
  load_row(row, logits, V, P);
  int position = positions[blockIdx.x] + 1;

  float maximum = MINUS_INFINITY;
#pragma unroll
  for (float logit : row) {
    maximum = fmaxf(maximum, nan_as_infinity(logit));
  }
  maximum = block_max(maximum);
  if (!isfinite(maximum)) {
    hold_row(tokens, position, S);
    return;
  }
  float lowest_logit = top_k < V ? find_threshold<true>(row, top_k) : MINUS_INFINITY;

  // From here on the row holds weights. The best token's is 1, so it survives any top_p.
  float sum = 0.0f;
#pragma unroll
  for (float& value : row) {
    value = value >= lowest_logit ? __expf((value - maximum) * inverse_temperature) : 0.0f;
    sum += value;
  }
  float lowest_weight = top_p < 1.0f ? find_threshold<false>(row, fmaxf(top_p * block_sum(sum), 1.0f)) : 0.0f;

  Best best;
#pragma unroll
  for (int slot = 0; slot < PER_THREAD; ++slot) {
    if (row[slot] >= lowest_weight && row[slot] > 0.0f) {
      best.consider(__fdividef(row[slot], waiting_time(seed_of_row(seed, blockIdx.x), position, token_of(slot))), slot);
    }
  }
  if (position < S) {
    best.append(tokens, positions, position, S);
  }
}
