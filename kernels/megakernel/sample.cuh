// Choosing the token, with the logits left where they were made: each block has a few hundred, in shared memory.
// The method is that of sample/threshold.cu. Each of its sums over the vocabulary is a vote here: every block sends
// two words, and reads those of all the others. So every block learns the token, and nobody has to announce it.
#pragma once
#include "common/random.cuh"
#include "common/reduce.cuh"
#include "megakernel/worker.cuh"

struct Sampling {
  int V;                      // the tokens that may be chosen
  float inverse_temperature;  // 0 for greedy
  int top_k;
  float top_p;
  unsigned long long seed;
};

using Vote = Pack<2, unsigned>;  // 30 bits in each word

class Sampler {
 public:
  __device__ Sampler(VoteMail& votes, const Sampling& options, Worker& worker)
      : votes(votes), options(options), worker(worker) {
  }

  __device__ int choose(int position) {
    Best likeliest = best([](float logit, int) { return logit; });
    if (options.inverse_temperature == 0.0f) {
      return likeliest.token;
    }
    maximum = likeliest.value;
    float lowest = options.top_k < options.V || options.top_p < 1.0f ? lowest_kept() : MINUS_INFINITY;
    auto speed = [&](float logit, int token) {
      return logit >= lowest ? __fdividef(weight(logit), waiting_time(options.seed, position, token)) : 0.0f;
    };
    return best(speed).token;
  }

 private:
  // Of equal values, the lowest token wins.
  struct Best {
    float value = MINUS_INFINITY;
    unsigned token = 0;

    __device__ void consider(float other_value, unsigned other_token) {
      if (other_value > value) {
        value = other_value;
        token = other_token;
      }
    }

    __device__ void join_warp() {
      float highest = warp_max(value);
      token = __reduce_min_sync(ALL_LANES, value == highest ? token : ~0u);
      value = highest;
    }
  };

  __device__ float weight(float logit) const {
    return __expf((logit - maximum) * options.inverse_temperature);
  }

  // Every warp goes through all of the block's logits.
  template <class Work>
  __device__ void for_own_tokens(Work work) const {
    Share<VOCABULARY> share;
#pragma unroll 4
    for (int row = lane(); row < min(share.count, options.V - share.first); row += 32) {
      work(worker.shared.logits[row], share.first + row);
    }
  }

  // A warp votes with the warps of the same number in the other blocks. Each lane tallies every 32nd block's vote.
  template <class Tally>
  __device__ void vote(Vote own, Tally tally) {
    constexpr int PACKS = parts_of(BLOCKS, 32);
    votes.next_turn();
    if (lane() < 2) {
      votes.send_bits(2 * (warp() * BLOCKS + blockIdx.x) + lane(), lane() == 0 ? own.at[0] : own.at[1]);
    }
    int indices[PACKS];
    for (int p = 0; p < PACKS; ++p) {
      indices[p] = 32 * p + lane() < BLOCKS ? 2 * (warp() * BLOCKS + 32 * p + lane()) : NOWHERE;
    }
    Vote all[PACKS];
    votes.receive(all, indices, worker.patience);
    for (int p = 0; p < PACKS; ++p) {
      if (indices[p] != NOWHERE) {
        tally(all[p]);
      }
    }
  }

  // The value travels whole: the two bits that the epoch takes from it ride with the token.
  template <class Value>
  __device__ Best best(Value value_of) {
    Best own;
    for_own_tokens([&](float logit, int token) { own.consider(value_of(logit, token), token); });
    own.join_warp();
    unsigned bits = __float_as_uint(own.value);
    Best all;
    vote({bits, own.token << 4 | bits % 4 << 2},
         [&](Vote other) { all.consider(__uint_as_float(other.at[0] | other.at[1] / 4 % 4), other.at[1] >> 4); });
    all.join_warp();
    all.token = min(all.token, VOCABULARY - 1);  // after an alarm it could be anything
    return all;
  }

  // Each warp names a logit, and everyone learns all eight cuts.
  __device__ const Cut* measure(float threshold) {
    int count = 0;
    float sum = 0.0f;
    for_own_tokens([&](float logit, int) {
      count += logit >= threshold;
      sum += logit >= threshold ? weight(logit) : 0.0f;
    });
    Cut cut = {threshold, 0, 0.0f};
    vote({__reduce_add_sync(ALL_LANES, unsigned(count)) << 2, __float_as_uint(warp_sum(sum))}, [&](Vote other) {
      cut.count += other.at[0] >> 2;
      cut.weight += __uint_as_float(other.at[1]);
    });
    cut = {threshold, __reduce_add_sync(ALL_LANES, cut.count), warp_sum(cut.weight)};
    auto& cuts = worker.next_board().cuts;
    if (lane() == 0) {
      cuts[warp()] = cut;
    }
    sync_workers();  // every warp's cut is there before anyone reads it
    return cuts;
  }

  // The highest cut that keeps `goal` tokens, or that much weight. `low` keeps enough, and `high` does not.
  // A vote cuts the gap into nine, until one token lies in it, or only tokens that tie.
  __device__ Cut narrow(Cut low, Cut high, bool by_count, float goal) {
    for (int round = 0; round < 64 && low.count - high.count > 1; ++round) {
      float gap = high.logit - low.logit;
      const Cut* cuts = measure(low.logit + gap * ((warp() + 1.0f) / (WARPS + 1)));
      for (int i = 0; i < WARPS; ++i) {
        if ((by_count ? cuts[i].count : cuts[i].weight) < goal) {
          high = cuts[i];
          break;
        }
        low = cuts[i];
      }
      if (high.logit - low.logit == gap) {
        break;
      }
    }
    return low;
  }

  // A token whose weight is below exp(-87) has none in float32, so the search starts there.
  __device__ float lowest_kept() {
    const Cut* ends =
        measure(warp() == 0 ? maximum - 87.0f / options.inverse_temperature : nextafterf(maximum, -MINUS_INFINITY));
    Cut kept = ends[0];
    Cut nothing = ends[1];
    if (options.top_k < kept.count) {
      kept = narrow(kept, nothing, true, options.top_k);
    }
    if (options.top_p < 1.0f) {
      kept = narrow(kept, nothing, false, fmaxf(options.top_p * kept.weight, 1.0f));  // the best token's weight is 1
    }
    return kept.logit;
  }

  VoteMail& votes;
  const Sampling& options;
  Worker& worker;
  float maximum;
};
