// A block owns whole heads of tokens. Of each tile of the cache, a consumer warp owns 16 keys and their values, which
// it has in registers before the query arrives. The epilogue warp handles the step's new keys, and merges the partial
// results.
//
// A row of the cache is 128 bytes, so ldmatrix, which reads 16 bytes from each of 8 rows, would find them all in the
// same banks. Here key k reads piece p ^ (k % 8) in place of piece p. One query needs only one of mma's 8 columns, so
// all 8 are free to undo that: column n serves the keys with k % 8 == n, with its pieces in their order.
#pragma once
#include "common/mask.cuh"
#include "common/overflow.cuh"
#include "megakernel/batch/state.cuh"

constexpr int TILES_AT_ONCE = 3;
constexpr float SCORE_SCALE = 1.4426950409f / 8.0f;  // scores are in powers of 2, and sqrt(D) is 8

// A row's new tokens follow one another, but for the last RUNNERS_UP, which are other guesses at the token before them.
// Those have its position, and do not see it or each other. In the cache, every new token has a place of its own.
constexpr int DEPTH = NEW_TOKENS - RUNNERS_UP;

// How many new tokens of its row this one follows.
__device__ inline int depth_of(int token) {
  return RUNNERS_UP ? min(token % NEW_TOKENS, DEPTH - 1) : token % NEW_TOKENS;
}

// How far past its position this token is stored. Only a runner-up is, as it shares the position of a proposal.
__device__ inline int places_ahead(int token) {
  return token % NEW_TOKENS - depth_of(token);
}

// One head of one of the step's tokens.
struct Head {
  int token;
  int head;
  int position;
  int old_keys;  // those of earlier steps
  half* keys;
  half* values;
  VisibleKeys tiles;
  int tile_count;  // that hold an old key
};

struct Cache {
  half* keys;  // of the first layer: (rows, H, S, D)
  half* values;
  size_t layer_stride;
  int tokens;
  int S;
  int window;
  int sinks;
  int own_position;  // lane i holds that of token i

  template <class Work>
  __device__ void for_own_heads(int layer, Work work) const {
#pragma unroll 1
    for (int index = blockIdx.x; index < tokens * H; index += BLOCKS) {
      int token = index / H;
      int position = __shfl_sync(ALL_LANES, own_position, token);
      int old_keys = position - depth_of(token);
      size_t offset = layer * layer_stride + size_t(token / NEW_TOKENS * H + index % H) * S * D;
      VisibleKeys tiles = visible_tiles(old_keys, old_keys, window, sinks, KEYS);
      int tile_count = tiles.count - (old_keys % KEYS == 0);
      work(Head{token, index % H, position, old_keys, keys + offset, values + offset, tiles, tile_count});
    }
  }
};

// The producer's side.
__device__ inline void load_old_keys(RingWriter& ring, const Head& own) {
#pragma unroll 1
  for (int tile = 0; tile < own.tile_count; ++tile) {
    int first = own.tiles[tile] * KEYS;
    ring.fill(own.keys + first * D, (own.old_keys - first) * D, KEYS * D, 0, false);
    ring.fill(own.values + first * D, (own.old_keys - first) * D, KEYS * D, 0, false);
  }
}

// This warp's 16 keys of a tile, and their values. Past the `count` that exist, the last repeats.
struct KeyTile {
  unsigned keys[D / 16][4];
  unsigned values[D / 16][4];

  __device__ void take(int count, Consumer& self) {
    self.ring.take<2>(
        [&](int which, const half* slot) {
          const half* row = slot + min(16 * warp() + lane() % 16, count - 1) * D;
#pragma unroll
          for (int i = 0; i < D / 16; ++i) {
            const half* piece = row + 8 * ((2 * i + lane() / 16) ^ lane() % 8);
            which == 0 ? load_matrices(keys[i], piece) : load_matrices_transposed(values[i], piece);
          }
        },
        self.spin);
  }
};

// A warp's online softmax. Key k's score comes out in column k % 8, in the very lane that holds that column's weight.
struct Softmax {
  float maximum = INITIAL_MAXIMUM;
  float sum = 0.0f;  // of this lane's weights
  float mixed[D / 16][4] = {};

  // `scores` start as the mask: 0 for a visible key in the lane that gets its score, and else minus infinity.
  __device__ void add(const KeyTile (&tiles)[TILES_AT_ONCE], float (&scores)[TILES_AT_ONCE][2],
                      const unsigned (&query)[D / 8]) {
    bool is_odd = lane() / 4 % 2;
    float highest = maximum;
#pragma unroll
    for (int tile = 0; tile < TILES_AT_ONCE; ++tile) {
      float products[2][4] = {};
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        mma(products[i % 2], tiles[tile].keys[i], query[2 * i], query[2 * i + 1]);
      }
      for (int i = 0; i < 2; ++i) {
        float product =
            is_odd ? products[0][2 * i + 1] + products[1][2 * i + 1] : products[0][2 * i] + products[1][2 * i];
        scores[tile][i] = scores[tile][i] == 0.0f ? product * SCORE_SCALE : MINUS_INFINITY;
        highest = fmaxf(highest, scores[tile][i]);
      }
    }
    highest = warp_max(highest);
    float shrink = fast_exp2(maximum - highest);
    maximum = highest;
    sum *= shrink;
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      mixed[i / 4][i % 4] *= shrink;
    }
#pragma unroll
    for (int tile = 0; tile < TILES_AT_ONCE; ++tile) {
      unsigned weights[2];
      for (int i = 0; i < 2; ++i) {
        float weight = fast_exp2(scores[tile][i] - highest);
        sum += weight;
        weights[i] = is_odd ? pack_halves(0.0f, weight) : pack_halves(weight, 0.0f);
      }
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        auto& values = tiles[tile].values[i];
        mma(mixed[i], {values[0], values[2], values[1], values[3]}, weights[0], weights[1]);
      }
    }
  }

  // Adds up the 8 columns, of which column n holds piece p ^ n in the place of piece p.
  __device__ void store(float (&partial)[D + 2]) const {
    float pieces[8];
#pragma unroll
    for (int p = 0; p < 8; ++p) {
      pieces[p] = mixed[p / 2][p % 2 * 2] + mixed[p / 2][(p + 1) % 2 * 2 + 1];
    }
    float total = warp_sum(sum);
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      float near = pieces[p] + __shfl_xor_sync(ALL_LANES, pieces[p + 2], 1);
      float far = pieces[p + 4] + __shfl_xor_sync(ALL_LANES, pieces[p + 6], 1);
      partial[8 * (lane() % 4 * 2 + p) + lane() / 4] = near + __shfl_xor_sync(ALL_LANES, far, 2);
    }
    if (lane() == 0) {
      store_pack<2, float>(&partial[D], {maximum, total});
    }
  }
};

// A lane's two dimensions of a token's query (0), key (1) or value (2).
__device__ inline int index_in_qkv(int token, int which, int head) {
  return (3 * token + which) * C + head * D + 2 * lane();
}

// The consumers' side.
__device__ inline void attend_to_old_keys(const BatchMailbox& qkv, const Cache& cache, const Head& own,
                                          Consumer& self) {
  sync_with_epilogue_warp();  // it has read the last partial results, and may now look for its inputs
  Softmax softmax;
  unsigned query[D / 8];
#pragma unroll 1
  for (int first = 0; first < own.tile_count; first += TILES_AT_ONCE) {
    KeyTile tiles[TILES_AT_ONCE] = {};
    float scores[TILES_AT_ONCE][2];
#pragma unroll
    for (int tile = 0; tile < TILES_AT_ONCE; ++tile) {
      int first_key = own.tiles[first + tile] * KEYS;
      bool exists = first + tile < own.tile_count;
      if (exists) {
        tiles[tile].take(own.old_keys - first_key, self);
      }
      for (int i = 0; i < 2; ++i) {
        int key = first_key + 16 * warp() + 8 * i + lane() / 4;
        bool is_seen = (key < own.old_keys) & ((key >= own.position - cache.window) | (key < cache.sinks));
        scores[tile][i] = exists & is_seen & (lane() % 4 == lane() / 8) ? 0.0f : MINUS_INFINITY;
      }
    }
    if (first == 0) {
      Pack<2, unsigned> words[1][1];
      self.receive(qkv, words, [&](int, int) { return qkv.words + index_in_qkv(own.token, 0, own.head); });
      auto dimension = [&](int i) { return overflow_as_nan(__uint_as_float(words[0][0].at[i])); };
      unsigned pair = pack_halves(dimension(0), dimension(1));
#pragma unroll
      for (int p = 0; p < D / 8; ++p) {
        query[p] = __shfl_xor_sync(ALL_LANES, pair, 4 * p);
      }
    }
    softmax.add(tiles, scores, query);
  }
  softmax.store(self.shared.partials[warp()]);
  sync_with_epilogue_warp();  // every partial result is there before they are merged
}

// The epilogue warp's side. A lane owns two dimensions. The row's new keys come from the mailbox, as the blocks that
// put them in the cache may not have done so yet.
__device__ inline void finish_head(const BatchMailbox& mixed, const BatchMailbox& qkv, const Cache& cache,
                                   const Head& own, Shared& shared, SpinLimit& spin) {
  sync_with_epilogue_warp();  // the block has sent its part of qkv
  Timer timer;
  timer.restart();
  timer.wait(own.token * H + own.head < BLOCKS ? PAUSE_QUERY : 0);
  int earlier = depth_of(own.token);
  int ahead = places_ahead(own.token);
  Pack<2, unsigned> words[1][1 + 2 * DEPTH];  // the query, then keys and values from this token's backwards
  auto address_of = [&](int, int p) {
    int token = p <= 2 ? own.token : own.token - ahead - min((p - 1) / 2, earlier);
    return qkv.words + index_in_qkv(token, p == 0 ? 0 : 2 - p % 2, own.head);
  };
  qkv.receive(words, address_of, spin);
  auto pair = [&](int p) { return float2{__uint_as_float(words[0][p].at[0]), __uint_as_float(words[0][p].at[1])}; };

  float scores[DEPTH];
  float highest = INITIAL_MAXIMUM;
#pragma unroll
  for (int back = 0; back < DEPTH; ++back) {
    float product = warp_sum(pair(0).x * pair(1 + 2 * back).x + pair(0).y * pair(1 + 2 * back).y);
    bool is_seen = back <= earlier && is_visible(own.position - back, own.position, cache.window, cache.sinks);
    scores[back] = is_seen ? product * SCORE_SCALE : MINUS_INFINITY;
    highest = fmaxf(highest, scores[back]);
  }
  if (own.position + ahead < cache.S) {
    int place = (own.position + ahead) * D + 2 * lane();
    *reinterpret_cast<unsigned*>(own.keys + place) =
        pack_halves(overflow_as_nan(pair(1).x), overflow_as_nan(pair(1).y));
    *reinterpret_cast<unsigned*>(own.values + place) = pack_halves(pair(2).x, pair(2).y);
  }

  sync_with_epilogue_warp();  // every partial result is there before they are merged
#pragma unroll
  for (auto& partial : shared.partials) {
    highest = fmaxf(highest, partial[D]);
  }
  float sum = 0.0f;
  float2 y = {};
  auto add = [&](float score, float weights, float2 values) {
    float shrink = fast_exp2(score - highest);
    sum += shrink * weights;
    y = {y.x + shrink * values.x, y.y + shrink * values.y};
  };
#pragma unroll
  for (int back = 0; back < DEPTH; ++back) {
    add(scores[back], 1.0f, pair(2 + 2 * back));
  }
#pragma unroll
  for (auto& partial : shared.partials) {
    add(partial[D], partial[D + 1], *reinterpret_cast<float2*>(&partial[2 * lane()]));
  }
  y = {__fdividef(y.x, sum), __fdividef(y.y, sum)};
  mixed.send_halves(index_of_halves<C>(own.token, own.head * D + 2 * lane()), y, true);
}
