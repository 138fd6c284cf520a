// Choosing the token, with the logits left where they were made: each block has a few hundred, in shared memory.
// The method is that of sample/threshold.cu. Each of its sums over the vocabulary is a vote here: every block sends
// two words, and reads those of all the others. So every block learns the token, and nobody has to announce it.
#pragma once
#include "common/overflow.cuh"
#include "common/random.cuh"
#include "common/reduce.cuh"
#include "megakernel/crew.cuh"

struct Sampling {
  int V;                      // the tokens that may be chosen
  float inverse_temperature;  // 0 for greedy
  int top_k;
  float top_p;
  unsigned long long seed;
};

using Vote = Pack<2, unsigned>;  // 30 bits in each word

struct Best {
  float value;
  unsigned token;
};

// The tokens whose logits reach `logit`: how many they are, and their weight.
struct Cut {
  float logit;
  int count;
  float weight;
};

// For the workers alone.
class Sampler {
 public:
  bool has_overflowed = false;  // at any token so far. Every block finds the same

  __device__ Sampler(Mail& mail, const Sampling& options, Crew& crew)
      : best_mail{mail.bests}, cut_mail{mail.cuts}, options(options), crew(crew) {
  }

  __device__ int choose(int position) {
    Best likeliest = best([](float logit, int) { return nan_as_infinity(logit); });
    has_overflowed |= !isfinite(likeliest.value);
    if (options.inverse_temperature == 0.0f || has_overflowed) {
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
  __device__ float weight(float logit) const {
    return __expf((logit - maximum) * options.inverse_temperature);
  }

  template <class Ballot>
  __device__ Ballot* next_ballots() {
    turn ^= 1;
    return reinterpret_cast<Ballot*>(crew.shared.ballots[turn]);
  }

  // Goes through the block's logits, from row `first` in steps of STEP.
  template <int STEP, class Work>
  __device__ void for_own_tokens(int first, Work work) const {
    Share<VOCABULARY> share;
#pragma unroll 4
    for (int row = first; row < min(share.count, options.V - share.first); row += STEP) {
      work(crew.shared.logits[row], share.first + row);
    }
  }

  // Sends this block's vote on a question. The caller is a whole warp.
  template <class Votes>
  __device__ static void cast(const Votes& votes, int question, Vote vote) {
    if (lane() < 2) {
      votes.send_bits(2 * (question * BLOCKS + blockIdx.x) + lane(), lane() == 0 ? vote.at[0] : vote.at[1]);
    }
  }

  // Goes through the blocks' votes on a question, from block `first` in steps of STEP.
  template <int STEP, class Votes, class Work>
  __device__ void for_votes(const Votes& votes, int question, int first, Work work) {
    constexpr int PACKS = parts_of(BLOCKS, STEP);
    crew.expect_mail_in(PAUSE);
    int indices[PACKS];
    for (int p = 0; p < PACKS; ++p) {
      indices[p] = first + p * STEP < BLOCKS ? 2 * (question * BLOCKS + first + p * STEP) : NOWHERE;
    }
    Vote all[PACKS];
    crew.wait_for_mail_time();
    votes.receive(all, indices, crew.patience);
    for (int p = 0; p < PACKS; ++p) {
      if (indices[p] != NOWHERE) {
        work(all[p]);
      }
    }
  }

  // Of equal values, the lowest token wins.
  __device__ static Best best_of_warp(Best own) {
    float highest = warp_max(own.value);
    return {highest, __reduce_min_sync(ALL_LANES, own.value == highest ? own.token : ~0u)};
  }

  __device__ Best best_of_block(Best own) {
    Best* bests = next_ballots<Best>();
    own = best_of_warp(own);
    if (lane() == 0) {
      bests[warp()] = own;
    }
    sync_workers();  // every warp's best is there before they are compared
    Best all = bests[0];
#pragma unroll
    for (int other = 1; other < WORKERS; ++other) {
      Best each = bests[other];
      all = each.value > all.value || (each.value == all.value && each.token < all.token) ? each : all;
    }
    return all;
  }

  // The value travels whole: the two bits that the epoch takes from it ride with the token.
  template <class Value>
  __device__ Best best(Value value_of) {
    Best seen = {MINUS_INFINITY, 0};
    auto consider = [&](float value, unsigned token) { seen = value > seen.value ? Best{value, token} : seen; };
    for_own_tokens<32 * WORKERS>(threadIdx.x, [&](float logit, int token) { consider(value_of(logit, token), token); });
    Best own = best_of_block(seen);
    best_mail.next_turn();
    if (warp() == 0) {
      unsigned bits = __float_as_uint(own.value);
      cast(best_mail, 0, {bits, own.token << 4 | bits % 4 << 2});
    }

    seen = {MINUS_INFINITY, 0};
    for_votes<32 * WORKERS>(best_mail, 0, threadIdx.x, [&](Vote vote) {
      consider(__uint_as_float(vote.at[0] | vote.at[1] / 4 % 4), vote.at[1] >> 4);
    });
    Best all = best_of_block(seen);
    return {all.value, min(all.token, VOCABULARY - 1)};  // once patience has run out, a token could be anything
  }

  // Each warp names a logit, and everyone learns all eight cuts.
  __device__ const Cut* measure(float threshold) {
    int count = 0;
    float sum = 0.0f;
    for_own_tokens<32>(lane(), [&](float logit, int) {
      count += logit >= threshold;
      sum += logit >= threshold ? weight(logit) : 0.0f;
    });
    cut_mail.next_turn();
    cast(cut_mail, warp(), {unsigned(__reduce_add_sync(ALL_LANES, count)) << 2, __float_as_uint(warp_sum(sum))});

    count = 0;
    sum = 0.0f;
    for_votes<32>(cut_mail, warp(), lane(), [&](Vote vote) {
      count += vote.at[0] >> 2;
      sum += __uint_as_float(vote.at[1]);
    });
    Cut cut = {threshold, __reduce_add_sync(ALL_LANES, count), warp_sum(sum)};
    Cut* cuts = next_ballots<Cut>();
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
      const Cut* cuts = measure(low.logit + gap * ((warp() + 1.0f) / (WORKERS + 1)));
      for (int i = 0; i < WORKERS; ++i) {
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

  BestMail best_mail;
  CutMail cut_mail;
  Sampling options;
  Crew& crew;
  int turn = 0;
  float maximum;
};
