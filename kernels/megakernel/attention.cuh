// Attention, split as in decode_attention/split.cu: a block owns a tile of one head's keys, a team of D / 8 lanes a key
// at a time, and a lane 8 of its dimensions. The old keys and values are in registers before the query arrives.
// The sender sees to the new key. The tiles are merged by whoever receives them, on the way into the next product.
#pragma once
#include "common/overflow.cuh"
#include "common/reduce.cuh"
#include "megakernel/cache.cuh"
#include "megakernel/linear.cuh"

constexpr int TEAM = D / 8;
constexpr int TEAMS = 32 * WORKERS / TEAM;
constexpr int ROUNDS = parts_of(KEYS, TEAMS);
constexpr float LOWEST = -1e30f;  // the maximum of no scores. It is finite, so that differences are never NaN

// Scores are in powers of 2, for fast_exp2.
__device__ inline float score_scale() {
  return 1.4426950409f * rsqrtf(D);
}

__device__ inline int own_dimension() {
  return threadIdx.x % TEAM * 8;
}

__device__ inline int own_key(int round) {
  return round * TEAMS + threadIdx.x / TEAM;
}

// This lane's part of the tile's keys, or of its values. Past the `count` that exist it is zero.
__device__ inline void read_old(float (&rows)[ROUNDS][8], const half* slot, int count) {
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

// Combines the lanes that own the same dimensions: one in each team of the warp.
template <class Combine>
__device__ inline float over_teams(float value, Combine combine) {
#pragma unroll
  for (int distance = TEAM; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// A worker's part is its weighted values, its highest score, and the sum of its weights exp2(score - highest).
__device__ inline void weigh(float (&part)[D + 4], const float (&scores)[ROUNDS], const float (&values)[ROUNDS][8]) {
  auto add = [](float a, float b) { return a + b; };
  float highest = LOWEST;
  for (float score : scores) {
    highest = fmaxf(highest, score);
  }
  highest = over_teams(highest, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0.0f;
  Pack<8, float> mixed = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    float weight = fast_exp2(scores[round] - highest);
    sum += weight;
    for (int i = 0; i < 8; ++i) {
      mixed.at[i] += weight * values[round][i];
    }
  }
  sum = over_teams(sum, add);
  for (float& value : mixed.at) {
    value = over_teams(value, add);
  }
  if (lane() < TEAM) {
    store_pack(&part[own_dimension()], mixed);
  }
  if (lane() == 0) {
    store_pack<2, float>(&part[D], {highest, sum});
  }
}

// The workers' side.
__device__ inline void attend_to_old(const QkvMail& qkv, const Cache& cache, const CacheTile& tile, int position,
                                     Crew& crew) {
  float keys[ROUNDS][8];
  float values[ROUNDS][8];
  crew.ring.take<2>([&](int i, const half* slot) { read_old(i == 0 ? keys : values, slot, tile.count); },
                    crew.patience);
  float scores[ROUNDS];  // they start as the mask
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    bool visible = is_visible(tile.number * KEYS + own_key(round), position, cache.window, cache.sinks);
    scores[round] = own_key(round) < tile.count && visible ? 0.0f : MINUS_INFINITY;
  }
  crew.stopwatch.note(WEIGHTS_HERE);

  int q = tile.head * D + own_dimension();
  Pack<4, float> query[2];
  crew.wait_for_mail_time();
  qkv.receive(query, {q, q + 4}, crew.patience);
  crew.stopwatch.note(INPUTS_HERE);

#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    float sum = 0.0f;
    for (int i = 0; i < 8; ++i) {
      sum += query[i / 4].at[i % 4] * keys[round][i];
    }
    scores[round] += warp_sum<TEAM>(sum) * score_scale();
  }
  weigh(crew.next_board().parts[warp()], scores, values);
  sync_crew();  // every worker's part is there before the sender merges them
}

// The sender's side. A lane owns two dimensions. The new key, which only the last tile has, is one more part.
__device__ inline void send_part(const PartMail& parts, const QkvMail& qkv, const CacheTile& tile, Crew& crew) {
  int d = 2 * lane() % D;
  bool owns = 2 * lane() < D;
  bool has_new = tile.count < KEYS;
  auto index = [&](int which) { return has_new && owns ? which * C + tile.head * D + d : NOWHERE; };
  Pack<2, float> fresh[3];
  crew.wait_for_mail_time();
  qkv.receive(fresh, {index(0), index(1), index(2)}, crew.patience);
  auto& [query, key, value] = fresh;
  float score = warp_sum(query.at[0] * key.at[0] + query.at[1] * key.at[1]) * score_scale();
  score = has_new ? score : LOWEST;

  auto& of_worker = crew.next_board().parts;
  sync_crew();  // every worker's part is there before they are merged
  float highest = score;
#pragma unroll
  for (int worker = 0; worker < WORKERS; ++worker) {
    highest = fmaxf(highest, of_worker[worker][D]);
  }
  float sum = fast_exp2(score - highest);
  float mixed[2] = {sum * value.at[0], sum * value.at[1]};
#pragma unroll
  for (int worker = 0; worker < WORKERS; ++worker) {
    float shrink = fast_exp2(of_worker[worker][D] - highest);
    mixed[0] += shrink * of_worker[worker][d];
    mixed[1] += shrink * of_worker[worker][d + 1];
    sum += shrink * of_worker[worker][D + 1];
  }
  int first = tile.number * PART_WORDS;
  if (owns) {
    parts.send(first + tile.head * D + d, mixed[0]);
    parts.send(first + tile.head * D + d + 1, mixed[1]);
  }
  if (lane() < 2) {
    parts.send(first + C + 4 * tile.head + lane(), lane() == 0 ? highest : sum);
  }

  // The loader reads these for the next token. The ring is shorter than a token's work, so it cannot do so early.
  if (has_new && owns) {
    unsigned key_pair = pack_halves(overflow_as_nan(key.at[0]), overflow_as_nan(key.at[1]));
    *reinterpret_cast<unsigned*>(tile.keys + tile.count * D + d) = key_pair;
    *reinterpret_cast<unsigned*>(tile.values + tile.count * D + d) = pack_halves(value.at[0], value.at[1]);
#if BULK
    asm volatile("fence.proxy.async.global;" ::: "memory");  // the copy engine sees ordinary stores only after this
#endif
  }
}

__device__ inline void attend(PartMail& parts, const QkvMail& qkv, const Cache& cache, int layer, int position,
                              Crew& crew) {
  parts.next_turn();
  crew.pause = PAUSE * 3 / 4;  // few blocks look for the query, so it comes sooner
  int pause = PAUSE_IDLE;      // a block with no tile has to sit the whole stage out
  cache.for_own_tiles(layer, position, [&](const CacheTile& tile) {
    if (crew.is_sender) {
      send_part(parts, qkv, tile, crew);
    } else {
      attend_to_old(qkv, cache, tile, position, crew);
    }
    pause = PAUSE;
  });
  crew.expect_mail_in(pause);
  crew.stopwatch.note(OUTPUTS_SENT);
}

// A source of inputs: the tiles' parts, merged as the online softmax merges. It waits for AT_ONCE tiles at a time.
__device__ inline auto merged(const PartMail& parts, VisibleKeys tiles, Crew& crew) {
  return [&parts, tiles, &crew](Inputs<C>& inputs) {
    constexpr int AT_ONCE = 4;
#pragma unroll
    for (int p = 0; p < LINE_PACKS; ++p) {
      int column = inputs.columns[p];
      float highest = LOWEST;
      float sum = 0.0f;
      Pack<4, float> mixed = {};
      for (int first = 0; first < tiles.count; first += AT_ONCE) {
        int of_values[AT_ONCE];
        int of_weights[AT_ONCE];
        for (int t = 0; t < AT_ONCE; ++t) {
          bool exists = column != NOWHERE && first + t < tiles.count;
          of_values[t] = exists ? tiles[first + t] * PART_WORDS + column : NOWHERE;
          of_weights[t] = exists ? tiles[first + t] * PART_WORDS + C + column / D * 4 : NOWHERE;
        }
        Letters<AT_ONCE, 4> values(parts, of_values);
        Letters<AT_ONCE, 2> weights(parts, of_weights);
        crew.wait_for_mail_time();
        crew.patience.wait_until([&] {
          values.look();
          weights.look();
          return values.have_come() & weights.have_come();
        });

        float before = highest;
        for (int t = 0; t < AT_ONCE; ++t) {
          highest = fmaxf(highest, first + t < tiles.count ? weights.value(t, 0) : LOWEST);
        }
        float shrink = fast_exp2(before - highest);
        sum *= shrink;
        for (float& value : mixed.at) {
          value *= shrink;
        }
        for (int t = 0; t < AT_ONCE; ++t) {
          shrink = fast_exp2(fminf(weights.value(t, 0) - highest, 0.0f));  // a tile that does not exist is all zeros
          sum += shrink * weights.value(t, 1);
          for (int i = 0; i < 4; ++i) {
            mixed.at[i] += shrink * values.value(t, i);
          }
        }
      }
      for (int i = 0; i < 4; ++i) {
        inputs.values[p].at[i] = __fdividef(mixed.at[i], sum);
      }
    }
  };
}
