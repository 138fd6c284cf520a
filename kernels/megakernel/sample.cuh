// Chooses the next token. The logits stay where they were made: each block has a few hundred, in shared memory.
// The method is that of sample/threshold.cu. Each of its reductions over the vocabulary is an all-reduce here: every
// block sends two words, and reads those of all the others. So every block learns the token, with no broadcast.
#pragma once
#include "common/overflow.cuh"
#include "common/random.cuh"
#include "common/reduce.cuh"
#include "megakernel/state.cuh"

struct Sampling {
  int V;                      // the tokens that may be chosen
  float inverse_temperature;  // 0 for greedy
  int top_k;
  float top_p;
  unsigned long long seed;
};

using Message = Pack<2, unsigned>;  // a block's partial result, with 30 bits in each word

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

// Only the consumer warps use this.
class Sampler {
 public:
  bool has_overflowed = false;  // whether any token so far has overflowed. All blocks agree

  __device__ Sampler(Mailboxes& mailboxes, const Sampling& options, WarpState& state)
      : best_mailbox{mailboxes.bests}, cut_mailbox{mailboxes.cuts}, options(options), state(state) {
  }

  __device__ int choose(int position) {
    Best top = best([](float logit, int) { return nan_as_infinity(logit); });
    has_overflowed |= !isfinite(top.value);
    if (options.inverse_temperature == 0.0f || has_overflowed) {
      return top.token;
    }
    maximum = top.value;
    float lowest = options.top_k < options.V || options.top_p < 1.0f ? lowest_kept() : MINUS_INFINITY;
    auto score = [&](float logit, int token) {
      return logit >= lowest ? __fdividef(weight(logit), waiting_time(options.seed, position, token)) : 0.0f;
    };
    return best(score).token;
  }

 private:
  __device__ float weight(float logit) const {
    return __expf((logit - maximum) * options.inverse_temperature);
  }

  template <class Element>
  __device__ Element* next_scratch() {
    turn ^= 1;
    return reinterpret_cast<Element*>(state.shared.sampler_scratch[turn]);
  }

  // Goes through the block's logits, from row `first` in steps of STEP.
  template <int STEP, class Work>
  __device__ void for_own_tokens(int first, Work work) const {
    OwnRows<VOCABULARY> rows;
#pragma unroll 4
    for (int row = first; row < min(rows.count, options.V - rows.first); row += STEP) {
      work(state.shared.logits[row], rows.first + row);
    }
  }

  // Sends this block's partial result of a reduction. The whole warp calls this.
  template <class Box>
  __device__ static void send(const Box& mailbox, int reduction, Message message) {
    if (lane() < 2) {
      mailbox.send_bits(2 * (reduction * BLOCKS + blockIdx.x) + lane(), lane() == 0 ? message.at[0] : message.at[1]);
    }
  }

  // Receives the blocks' partial results of a reduction, from block `first` in steps of STEP.
  template <int STEP, class Box, class Work>
  __device__ void for_messages(const Box& mailbox, int reduction, int first, Work work) {
    constexpr int PACKS = ceil_div(BLOCKS, STEP);
    state.delay_next_poll(PAUSE);
    int indices[PACKS];
    for (int p = 0; p < PACKS; ++p) {
      indices[p] = first + p * STEP < BLOCKS ? 2 * (reduction * BLOCKS + first + p * STEP) : NO_INDEX;
    }
    Message all[PACKS];
    state.wait_before_polling();
    mailbox.receive(all, indices, state.spin);
    for (int p = 0; p < PACKS; ++p) {
      if (indices[p] != NO_INDEX) {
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
    Best* bests = next_scratch<Best>();
    own = best_of_warp(own);
    if (lane() == 0) {
      bests[warp()] = own;
    }
    sync_consumers();  // every warp's best is there before they are compared
    Best all = bests[0];
#pragma unroll
    for (int other = 1; other < CONSUMERS; ++other) {
      Best each = bests[other];
      all = each.value > all.value || (each.value == all.value && each.token < all.token) ? each : all;
    }
    return all;
  }

  // Finds the best token of all the blocks. The value stays exact: the two bits that the epoch takes from it are sent
  // in the token's word.
  template <class Value>
  __device__ Best best(Value value_of) {
    Best seen = {MINUS_INFINITY, 0};
    auto consider = [&](float value, unsigned token) { seen = value > seen.value ? Best{value, token} : seen; };
    for_own_tokens<32 * CONSUMERS>(threadIdx.x,
                                   [&](float logit, int token) { consider(value_of(logit, token), token); });
    Best own = best_of_block(seen);
    best_mailbox.next_epoch();
    if (warp() == 0) {
      unsigned bits = __float_as_uint(own.value);
      send(best_mailbox, 0, {bits, own.token << 4 | bits % 4 << 2});
    }

    seen = {MINUS_INFINITY, 0};
    for_messages<32 * CONSUMERS>(best_mailbox, 0, threadIdx.x, [&](Message message) {
      consider(__uint_as_float(message.at[0] | message.at[1] / 4 % 4), message.at[1] >> 4);
    });
    Best all = best_of_block(seen);
    return {all.value, min(all.token, VOCABULARY - 1)};  // after a timeout, a token could be anything
  }

  // Each warp proposes a threshold, and every warp gets the cuts at all eight.
  __device__ const Cut* measure(float threshold) {
    int count = 0;
    float sum = 0.0f;
    for_own_tokens<32>(lane(), [&](float logit, int) {
      count += logit >= threshold;
      sum += logit >= threshold ? weight(logit) : 0.0f;
    });
    cut_mailbox.next_epoch();
    send(cut_mailbox, warp(), {unsigned(__reduce_add_sync(ALL_LANES, count)) << 2, __float_as_uint(warp_sum(sum))});

    count = 0;
    sum = 0.0f;
    for_messages<32>(cut_mailbox, warp(), lane(), [&](Message message) {
      count += message.at[0] >> 2;
      sum += __uint_as_float(message.at[1]);
    });
    Cut cut = {threshold, __reduce_add_sync(ALL_LANES, count), warp_sum(sum)};
    Cut* cuts = next_scratch<Cut>();
    if (lane() == 0) {
      cuts[warp()] = cut;
    }
    sync_consumers();  // every warp's cut is there before anyone reads it
    return cuts;
  }

  // Finds the highest cut that keeps `goal` tokens, or that much weight. `low` keeps enough, and `high` does not.
  // Each round divides the gap into nine, until one token lies in it, or only tokens that tie.
  __device__ Cut narrow(Cut low, Cut high, bool by_count, float goal) {
    for (int round = 0; round < 64 && low.count - high.count > 1; ++round) {
      float gap = high.logit - low.logit;
      const Cut* cuts = measure(low.logit + gap * ((warp() + 1.0f) / (CONSUMERS + 1)));
      for (int i = 0; i < CONSUMERS; ++i) {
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

  BestMailbox best_mailbox;
  CutMailbox cut_mailbox;
  Sampling options;
  WarpState& state;
  int turn = 0;
  float maximum;
};
