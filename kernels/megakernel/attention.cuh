// Attention, split as in decode_attention/split.cu: a block owns a tile of one head's keys, a group of D / 8 lanes one
// key at a time, and a lane 8 of its dimensions. The cached keys and values are in registers before the query arrives.
// The epilogue warp handles the new key. Each block that receives the tiles' partial results merges them, on the way
// into the next product.
#pragma once
#include "common/overflow.cuh"
#include "common/reduce.cuh"
#include "megakernel/cache.cuh"
#include "megakernel/linear.cuh"

constexpr int GROUP_LANES = D / 8;
constexpr int GROUPS = 32 * CONSUMERS / GROUP_LANES;
constexpr int ROUNDS = ceil_div(KEYS, GROUPS);

// Scores are in powers of 2, for fast_exp2.
__device__ inline float score_scale() {
  return 1.4426950409f * rsqrtf(D);
}

__device__ inline int own_dimension() {
  return threadIdx.x % GROUP_LANES * 8;
}

__device__ inline int own_key(int round) {
  return round * GROUPS + threadIdx.x / GROUP_LANES;
}

// Reads this lane's part of the tile's keys, or of its values. Rows past the first `count` are zero.
__device__ inline void read_cached(float (&rows)[ROUNDS][8], const half* slot, int count) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    auto* source = reinterpret_cast<const unsigned*>(slot + own_key(round) * D + own_dimension());
    auto pairs = own_key(round) < count ? load_pack<4>(source) : Pack<4, unsigned>{};
    for (int i = 0; i < 4; ++i) {
      float2 pair = __half22float2(reinterpret_cast<const half2&>(pairs.at[i]));
      rows[round][2 * i] = pair.x;
      rows[round][2 * i + 1] = pair.y;
    }
  }
}

// Combines the lanes that own the same dimensions: one in each group of the warp.
template <class Combine>
__device__ inline float reduce_groups(float value, Combine combine) {
#pragma unroll
  for (int distance = GROUP_LANES; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// A consumer's partial result is its weighted values, its highest score, and the sum of its weights exp2(score -
// highest).
__device__ inline void partial_softmax(float (&partial)[D + 4], const float (&scores)[ROUNDS],
                                       const float (&values)[ROUNDS][8]) {
  auto add = [](float a, float b) { return a + b; };
  float highest = INITIAL_MAXIMUM;
  for (float score : scores) {
    highest = fmaxf(highest, score);
  }
  highest = reduce_groups(highest, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0.0f;
  Pack<8, float> weighted = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    float weight = fast_exp2(scores[round] - highest);
    sum += weight;
    for (int i = 0; i < 8; ++i) {
      weighted.at[i] += weight * values[round][i];
    }
  }
  sum = reduce_groups(sum, add);
  for (float& value : weighted.at) {
    value = reduce_groups(value, add);
  }
  if (lane() < GROUP_LANES) {
    store_pack(&partial[own_dimension()], weighted);
  }
  if (lane() == 0) {
    store_pack<2, float>(&partial[D], {highest, sum});
  }
}

// The consumer warps run this.
__device__ inline void attend_to_cached(const QkvMailbox& qkv, const Cache& cache, const CacheTile& tile, int position,
                                        WarpState& state) {
  float keys[ROUNDS][8];
  float values[ROUNDS][8];
  state.ring.take<2>([&](int i, const half* slot) { read_cached(i == 0 ? keys : values, slot, tile.count); },
                     state.spin);
  float scores[ROUNDS];  // they start as the mask
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    bool visible = is_visible(tile.number * KEYS + own_key(round), position, cache.window, cache.sinks);
    scores[round] = own_key(round) < tile.count && visible ? 0.0f : MINUS_INFINITY;
  }
  state.stopwatch.record(WEIGHTS_READY);

  int q = tile.head * D + own_dimension();
  Pack<4, float> query[2];
  state.wait_before_polling();
  qkv.receive(query, {q, q + 4}, state.spin);
  state.stopwatch.record(INPUTS_READY);

#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    float sum = 0.0f;
    for (int i = 0; i < 8; ++i) {
      sum += query[i / 4].at[i % 4] * keys[round][i];
    }
    scores[round] += warp_sum<GROUP_LANES>(sum) * score_scale();
  }
  partial_softmax(state.next_scratch().partials[warp()], scores, values);
  sync_with_epilogue();  // every consumer's partial result is there before the epilogue warp merges them
}

// The epilogue warp runs this. A lane owns two dimensions. The new key, which only the last tile has, is merged as one
// more partial result.
__device__ inline void send_partial(const PartialMailbox& partials, const QkvMailbox& qkv, const CacheTile& tile,
                                    WarpState& state) {
  int d = 2 * lane() % D;
  bool owns = 2 * lane() < D;
  bool has_new = tile.count < KEYS;
  auto index = [&](int which) { return has_new && owns ? which * C + tile.head * D + d : NO_INDEX; };
  Pack<2, float> fresh[3];
  state.wait_before_polling();
  qkv.receive(fresh, {index(0), index(1), index(2)}, state.spin);
  auto& [query, key, value] = fresh;
  float score = warp_sum(query.at[0] * key.at[0] + query.at[1] * key.at[1]) * score_scale();
  score = has_new ? score : INITIAL_MAXIMUM;

  auto& of_consumer = state.next_scratch().partials;
  sync_with_epilogue();  // every consumer's partial result is there before they are merged
  float highest = score;
#pragma unroll
  for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
    highest = fmaxf(highest, of_consumer[consumer][D]);
  }
  float sum = fast_exp2(score - highest);
  float weighted[2] = {sum * value.at[0], sum * value.at[1]};
#pragma unroll
  for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
    float rescale = fast_exp2(of_consumer[consumer][D] - highest);
    weighted[0] += rescale * of_consumer[consumer][d];
    weighted[1] += rescale * of_consumer[consumer][d + 1];
    sum += rescale * of_consumer[consumer][D + 1];
  }
  int first = tile.number * PARTIAL_WORDS;
  if (owns) {
    partials.send(first + tile.head * D + d, weighted[0]);
    partials.send(first + tile.head * D + d + 1, weighted[1]);
  }
  if (lane() < 2) {
    partials.send(first + C + 4 * tile.head + lane(), lane() == 0 ? highest : sum);
  }

  // The producer reads these for the next token. The ring is shorter than a token's work, so it cannot do so early.
  if (has_new && owns) {
    unsigned key_pair = pack_halves(overflow_as_nan(key.at[0]), overflow_as_nan(key.at[1]));
    *reinterpret_cast<unsigned*>(tile.keys + tile.count * D + d) = key_pair;
    *reinterpret_cast<unsigned*>(tile.values + tile.count * D + d) = pack_halves(value.at[0], value.at[1]);
#if BULK
    asm volatile("fence.proxy.async.global;" ::: "memory");  // the TMA sees ordinary stores only after this
#endif
  }
}

__device__ inline void attend(PartialMailbox& partials, const QkvMailbox& qkv, const Cache& cache, int layer,
                              int position, WarpState& state) {
  partials.next_epoch();
  state.pause = PAUSE * 3 / 4;  // few blocks poll for the query, so it comes sooner
  int pause = PAUSE_IDLE;       // a block with no tile is idle for the whole stage
  cache.for_own_tiles(layer, position, [&](const CacheTile& tile) {
    if (state.is_epilogue) {
      send_partial(partials, qkv, tile, state);
    } else {
      attend_to_cached(qkv, cache, tile, position, state);
    }
    pause = PAUSE;
  });
  state.delay_next_poll(pause);
  state.stopwatch.record(OUTPUTS_SENT);
}

// Four dimensions of the online softmax over the tiles' partial results.
struct Merger {
  float highest = INITIAL_MAXIMUM;
  float sum = 0.0f;
  Pack<4, float> weighted = {};

  // Adds COUNT of the polled tiles, from `first` on, of which the first `existing` exist. The others are all zeros.
  template <int COUNT, class Values, class Weights>
  __device__ void add(const Values& values, const Weights& weights, int first, int existing) {
    float before = highest;
    for (int t = 0; t < COUNT; ++t) {
      highest = fmaxf(highest, t < existing ? weights.value(first + t, 0) : INITIAL_MAXIMUM);
    }
    float rescale = fast_exp2(before - highest);
    sum *= rescale;
    for (float& value : weighted.at) {
      value *= rescale;
    }
    for (int t = first; t < first + COUNT; ++t) {
      rescale = fast_exp2(fminf(weights.value(t, 0) - highest, 0.0f));
      sum += rescale * weights.value(t, 1);
      for (int i = 0; i < 4; ++i) {
        weighted.at[i] += rescale * values.value(t, i);
      }
    }
  }
};

// A source of inputs: the tiles' partial results, merged. It waits for AT_ONCE tiles at a time, for all a lane's packs.
__device__ inline auto merged(const PartialMailbox& partials, VisibleKeys tiles, WarpState& state) {
  return [&partials, tiles, &state](Inputs<C>& inputs) {
    constexpr int AT_ONCE = 4;
    constexpr int POLLS = SEGMENT_PACKS * AT_ONCE;
    Merger mergers[SEGMENT_PACKS];
    for (int first = 0; first < tiles.count; first += AT_ONCE) {
      int of_values[POLLS];
      int of_weights[POLLS];
#pragma unroll
      for (int i = 0; i < POLLS; ++i) {
        int column = inputs.columns[i / AT_ONCE];
        int tile = first + i % AT_ONCE;
        bool exists = column != NO_INDEX && tile < tiles.count;
        of_values[i] = exists ? tiles[tile] * PARTIAL_WORDS + column : NO_INDEX;
        of_weights[i] = exists ? tiles[tile] * PARTIAL_WORDS + C + column / D * 4 : NO_INDEX;
      }
      Poll<POLLS, 4> values(partials, of_values);
      Poll<POLLS, 2> weights(partials, of_weights);
      state.wait_before_polling();
      state.spin.wait_until([&] {
        values.load();
        weights.load();
        return values.has_arrived() & weights.has_arrived();
      });
#pragma unroll
      for (int p = 0; p < SEGMENT_PACKS; ++p) {
        mergers[p].add<AT_ONCE>(values, weights, p * AT_ONCE, tiles.count - first);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * SEGMENT_PACKS; ++i) {
      inputs.values[i / 4].at[i % 4] = __fdividef(mergers[i / 4].weighted.at[i % 4], mergers[i / 4].sum);
    }
  };
}
