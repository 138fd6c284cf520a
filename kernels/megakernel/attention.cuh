// Attention, split as in decode_attention/split.cu: a block owns a tile of one head's keys, a team of D / 8 lanes a key
// at a time, and a lane 8 of its dimensions. The old keys and values are in registers before the query arrives.
// The tiles are merged by whoever receives them, on the way into the next product.
#pragma once
#include "common/reduce.cuh"
#include "megakernel/cache.cuh"
#include "megakernel/linear.cuh"

constexpr int TEAM = D / 8;
constexpr int TEAMS = WORKERS / TEAM;
constexpr int OLD = parts_of(KEYS, TEAMS);  // a team has so many keys from the cache, and then perhaps the new one
constexpr float LOWEST = -1e30f;            // the maximum of no scores. It is finite, so that differences are never NaN

using Rows8 = float[OLD + 1][8];

__device__ inline int own_dimension() {
  return threadIdx.x % TEAM * 8;
}

__device__ inline int own_key(int round) {
  return round * TEAMS + threadIdx.x / TEAM;
}

// This lane's part of the tile's keys, or of its values. Past the `count` that exist it is zero.
__device__ inline void take_old(Rows8& rows, int count, Worker& worker) {
  const half* slot = worker.ring.take(worker.patience) + own_dimension();
#pragma unroll
  for (int round = 0; round < OLD; ++round) {
    auto pairs = own_key(round) < count ? load_pack<4>(reinterpret_cast<const unsigned*>(slot + own_key(round) * D))
                                        : Pack<4, unsigned>{};
    for (int i = 0; i < 8; ++i) {
      rows[round][i] = float(__ushort_as_half(pairs.at[i / 2] >> i % 2 * 16));
    }
  }
  worker.ring.give_back();
}

__device__ inline void append(half* row, const float (&eight)[8]) {
  Pack<4, unsigned> pairs;
  for (int i = 0; i < 4; ++i) {
    pairs.at[i] = pack_halves(eight[2 * i], eight[2 * i + 1]);
  }
  store_pack(reinterpret_cast<unsigned*>(row + own_dimension()), pairs);
}

// Combines the lanes that own the same dimensions: one in each team of the warp.
template <class Combine>
__device__ inline float over_teams(float value, Combine combine) {
#pragma unroll
  for (int distance = TEAM; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// A warp's part is its weighted values, its highest score, and the sum of its weights exp(score - highest).
__device__ inline void weigh(float (&part)[D + 2], const float (&scores)[OLD + 1], const Rows8& values) {
  auto add = [](float a, float b) { return a + b; };
  float highest = LOWEST;
  for (float score : scores) {
    highest = fmaxf(highest, score);
  }
  highest = over_teams(highest, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0.0f;
  float mixed[8] = {};
#pragma unroll
  for (int round = 0; round <= OLD; ++round) {
    float weight = fast_exp2(scores[round] - highest);
    sum += weight;
    for (int i = 0; i < 8; ++i) {
      mixed[i] += weight * values[round][i];
    }
  }
  sum = over_teams(sum, add);
  for (float& value : mixed) {
    value = over_teams(value, add);
  }
  if (lane() < TEAM) {
    for (int i = 0; i < 8; ++i) {
      part[own_dimension() + i] = mixed[i];
    }
  }
  if (lane() == 0) {
    part[D] = highest;
    part[D + 1] = sum;
  }
}

// Merges the warps' parts, and sends the tile's: its mean value, and the logarithm of its weight.
__device__ inline void send_part(const PartMail& parts, const CacheTile& tile, const float (&of_warp)[WARPS][D + 2]) {
  float highest = LOWEST;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    highest = fmaxf(highest, of_warp[other][D]);
  }
  float mixed = 0.0f;
  float sum = 0.0f;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    float shrink = fast_exp2(of_warp[other][D] - highest);
    mixed += shrink * of_warp[other][threadIdx.x];
    sum += shrink * of_warp[other][D + 1];
  }
  parts.send(tile.number * PART_WORDS + tile.head * D + threadIdx.x, __fdividef(mixed, sum));
  if (threadIdx.x < 4) {
    parts.send(tile.number * PART_WORDS + C + 4 * tile.head + threadIdx.x, highest + __log2f(sum));
  }
}

__device__ inline void attend(PartMail& parts, const QkvMail& qkv, const Cache& cache, int layer, int position,
                              Worker& worker) {
  parts.next_turn();
  cache.for_own_tiles(layer, position, [&](const CacheTile& tile) {
    int first = tile.number * KEYS;
    int count = min(position - first, KEYS);
    bool has_new = count < KEYS && threadIdx.x < TEAM;  // the first team, in the last tile
    Rows8 keys;
    Rows8 values;
    take_old(keys, count, worker);
    take_old(values, count, worker);
    float scores[OLD + 1];  // in powers of 2. They start as the mask
#pragma unroll
    for (int round = 0; round < OLD; ++round) {
      bool counts = own_key(round) < count && is_visible(first + own_key(round), position, cache.window, cache.sinks);
      scores[round] = counts ? 0.0f : MINUS_INFINITY;
    }
    scores[OLD] = has_new ? 0.0f : MINUS_INFINITY;
    worker.stopwatch.note(WEIGHTS_HERE);

    int q = tile.head * D + own_dimension();
    auto if_new = [&](int index) { return has_new ? index : NOWHERE; };
    Pack<4, float> fresh[6];  // the query, the new key and the new value
    qkv.receive(fresh, {q, q + 4, if_new(C + q), if_new(C + q + 4), if_new(2 * C + q), if_new(2 * C + q + 4)},
                worker.patience);
    memcpy(keys[OLD], &fresh[2], sizeof(keys[OLD]));
    memcpy(values[OLD], &fresh[4], sizeof(values[OLD]));
    worker.stopwatch.note(INPUTS_HERE);

#pragma unroll
    for (int round = 0; round <= OLD; ++round) {
      float sum = 0.0f;
      for (int i = 0; i < 8; ++i) {
        sum += fresh[i / 4].at[i % 4] * keys[round][i];
      }
      scores[round] += warp_sum<TEAM>(sum) * (1.4426950409f * rsqrtf(D));
    }
    auto& of_warp = worker.next_board().parts;
    weigh(of_warp[warp()], scores, values);
    sync_workers();  // every warp's part is there before they are merged
    if (threadIdx.x < D) {
      send_part(parts, tile, of_warp);
    }

    // The loader reads these for the next token. The ring is shorter than a token's work, so it cannot do so early.
    if (has_new) {
      append(tile.keys + count * D, keys[OLD]);
      append(tile.values + count * D, values[OLD]);
#if BULK
      asm volatile("fence.proxy.async.global;" ::: "memory");  // the copy engine sees ordinary stores only after this
#endif
    }
  });
  worker.stopwatch.note(OUTPUTS_SENT);
}

// A source of inputs: the mean of the tiles' mean values, by their weights. It waits for AT_ONCE tiles at a time.
__device__ inline auto merged(const PartMail& parts, VisibleKeys tiles, Worker& worker) {
  return [&parts, tiles, &worker](Inputs<C>& inputs) {
    constexpr int AT_ONCE = 4;
#pragma unroll
    for (int p = 0; p < PANEL_PACKS; ++p) {
      int column = inputs.columns[p];
      float highest = LOWEST;
      float sum = 0.0f;
      Pack<4, float> mixed = {};
      for (int first = 0; first < tiles.count; first += AT_ONCE) {
        int indices[2 * AT_ONCE];
        for (int t = 0; t < AT_ONCE; ++t) {
          bool exists = column != NOWHERE && first + t < tiles.count;
          indices[t] = exists ? tiles[first + t] * PART_WORDS + column : NOWHERE;
          indices[AT_ONCE + t] = exists ? tiles[first + t] * PART_WORDS + C + column / D * 4 : NOWHERE;
        }
        Pack<4, float> got[2 * AT_ONCE];
        parts.receive(got, indices, worker.patience);

        float logarithms[AT_ONCE];
        float before = highest;
        for (int t = 0; t < AT_ONCE; ++t) {
          logarithms[t] = first + t < tiles.count ? got[AT_ONCE + t].at[0] : MINUS_INFINITY;
          highest = fmaxf(highest, logarithms[t]);
        }
        float shrink = fast_exp2(before - highest);
        sum *= shrink;
        for (float& value : mixed.at) {
          value *= shrink;
        }
        for (int t = 0; t < AT_ONCE; ++t) {
          float weight = fast_exp2(logarithms[t] - highest);
          sum += weight;
          for (int i = 0; i < 4; ++i) {
            mixed.at[i] += weight * got[t].at[i];
          }
        }
      }
      for (int i = 0; i < 4; ++i) {
        inputs.values[p].at[i] = __fdividef(mixed.at[i], sum);
      }
    }
  };
}
