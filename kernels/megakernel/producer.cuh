// The producer warp's schedule: all that this block reads for one token, in the order in which the consumers use it.
#pragma once
#include "megakernel/cache.cuh"
#include "megakernel/ring.cuh"

template <int N, int K>
__device__ inline void load_linear(RingWriter& ring, const Linear<N, K>& linear) {
  constexpr int LENGTH = SEGMENT(BITS);
  OwnRows<N> rows;
#pragma unroll 1
  for (int tile = 0; tile < tiles_of<N, K>; ++tile) {
    ring.fill(linear.weight[rows.first] + tile * 8 * LENGTH, rows.count * (K / C * LENGTH) - tile * 8 * LENGTH,
              4 * LENGTH, 4 * LENGTH, false);
  }
}

// HEAD_KEPT of every 8 tiles are asked to stay in L2 until the next token. No mailbox is in use once the consumers have
// begun on the head, so from then on the producer is not paced.
__device__ inline void load_head(RingWriter& ring, const half* head) {
  constexpr int LENGTH = SEGMENT(HEAD_BITS);
  OwnRows<VOCABULARY> rows;
#pragma unroll 1
  for (int tile = 0; tile < tiles_of<VOCABULARY, C>; ++tile) {
    ring.paced = tile < SLOTS;
    bool keep_in_l2 = tile * HEAD_KEPT % 8 < HEAD_KEPT;
    ring.fill(head + size_t(rows.first + 8 * tile) * LENGTH, (rows.count - 8 * tile) * LENGTH, 4 * LENGTH, 4 * LENGTH,
              keep_in_l2);
  }
  ring.paced = true;
}

__device__ inline void load_for_token(RingWriter& ring, const Layer* layers, const half* head, const Cache& cache,
                                      int position) {
  for (int layer = 0; layer < LAYERS; ++layer) {
    load_linear(ring, layers[layer].qkv);
    cache.for_own_tiles(layer, position, [&](const CacheTile& tile) {
      ring.fill(tile.keys, tile.count * D, KEYS * D, 0, false);
      ring.fill(tile.values, tile.count * D, KEYS * D, 0, false);
    });
    load_linear(ring, layers[layer].proj);
    load_linear(ring, layers[layer].up);
    load_linear(ring, layers[layer].down);
  }
  load_head(ring, head);
}

static_assert(SLOTS <= 3 * LAYERS + tiles_of<VOCABULARY, C>, "the producer could read keys that are not written yet");
