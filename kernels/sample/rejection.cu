// A block owns one row.
// New since threshold.cu: far fewer passes over the row. top-k's bisection starts from close bounds, and top-p needs no
// threshold at all. A token is drawn first, and only that one is tested. If top-p rejects it, it rejects every lighter
// token too, so the draw is repeated among the heavier ones, with the same random numbers. That ends with the same
// token.
#include "common/overlap.cuh"
#include "common/random.cuh"
#include "sample/row.cuh"

// A threshold that k of the values reach, or more if they tie. `count` says how many reach a given one. At least k
// reach `low`, and none passes `high`.
template <class Count>
__device__ inline float bisect(float low, float high, int k, Count count) {
  high = nextafterf(high, -MINUS_INFINITY);
  for (float middle = 0.5f * (low + high); low < middle && middle < high; middle = 0.5f * (low + high)) {
    int reach = count(middle);
    if (reach == k) {
      return middle;
    }
    low = reach > k ? middle : low;
    high = reach > k ? high : middle;
  }
  return low;
}

// If k threads each have a logit that reaches some threshold, then k tokens do, and seldom many more. So the threads'
// own maxima give a close bound, and a barrier can count those.
__device__ inline float top_k_threshold(const Row& row, float own_maximum, float maximum, int k) {
  auto threads_reaching = [&](float threshold) { return __syncthreads_count(own_maximum >= threshold); };
  auto tokens_reaching = [&](float threshold) {
    float count = 0.0f;
#pragma unroll
    for (int slot = 0; slot < PER_THREAD; ++slot) {
      count += row[slot] >= threshold ? 1.0f : 0.0f;
    }
    return int(block_sum(count));
  };
  constexpr float LOWEST = -1e38f;
  float own_minimum = maximum;
#pragma unroll
  for (float logit : row) {
    own_minimum = logit > LOWEST ? fminf(own_minimum, logit) : own_minimum;
  }
  float low = bisect(-block_max(-own_minimum), maximum, k, threads_reaching);
  return tokens_reaching(low) <= k ? low : bisect(low, maximum, k, tokens_reaching);
}

// Visits the slots whose values pass `cut`. A warp takes as many turns as its busiest lane has such slots.
template <class Visit>
__device__ inline void for_each_above(const Row& row, float cut, Visit visit) {
#pragma unroll
  for (int first = 0; first < PER_THREAD; first += 32) {
    unsigned waiting = 0;
#pragma unroll
    for (int slot = 0; slot < PER_THREAD; ++slot) {
      waiting |= slot / 32 == first / 32 && row[slot] > cut ? 1u << slot % 32 : 0;
    }
    for (; waiting != 0; waiting &= waiting - 1) {
      visit(first + __ffs(waiting) - 1);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sample(int* tokens, int* positions, const float* logits, int S, int V, int P, float inverse_temperature, int top_k,
           float top_p, Seed seed) {
  wait_for_previous_kernel();
  Row row;
  load_row(row, logits, V, P);
  int position = positions[blockIdx.x] + 1;

  float own_maximum = MINUS_INFINITY;
#pragma unroll
  for (float logit : row) {
    own_maximum = fmaxf(own_maximum, nan_as_infinity(logit));
  }
  float maximum = block_max(own_maximum);
  if (!isfinite(maximum)) {
    hold_row(tokens, position, S);
    return;
  }
  float lowest_logit = top_k < V ? top_k_threshold(row, own_maximum, maximum, top_k) : MINUS_INFINITY;

  // From here on the row holds weights. The best token's is 1, so it survives any top_p.
  auto weight_of = [&](float logit) { return __expf((logit - maximum) * inverse_temperature); };
  float sum = 0.0f;
#pragma unroll
  for (float& value : row) {
    value = value >= lowest_logit ? weight_of(value) : 0.0f;
    sum += value;
  }
  float goal = fmaxf(top_p * block_sum(sum), 1.0f);

  Best best;
  float cut = 0.0f;  // tokens of this weight, and lighter ones, are out
  while (true) {
    best = {};
    float best_weight = 0.0f;
    // Registers cannot be indexed at run time, so a token that is still in has its logit read again.
    for_each_above(row, cut, [&](int slot) {
      float weight = weight_of(logits[size_t(blockIdx.x) * P + token_of(slot)]);
      best.consider(__fdividef(weight, waiting_time(seed_of_row(seed, blockIdx.x), position, token_of(slot))), slot);
      best_weight = best.token == token_of(slot) ? weight : best_weight;
    });
    if (top_p >= 1.0f) {
      break;
    }
    // The winner stays if the tokens that outweigh it fall short of top_p.
    float winning_weight = block_max(best.value == block_max(best.value) ? best_weight : 0.0f);
    float heavier = 0.0f;
#pragma unroll
    for (float weight : row) {
      heavier += weight > winning_weight ? weight : 0.0f;
    }
    if (block_sum(heavier) < goal || winning_weight <= cut) {  // the cut must rise, so the loop ends
      break;
    }
    cut = winning_weight;
  }
  if (position < S) {
    best.append(tokens, positions, position, S);
  }
}
