// The loader's schedule: all that this block reads for one token, in the order in which its workers take it.
#pragma once
#include "megakernel/cache.cuh"
#include "megakernel/ring.cuh"

// `kept` of every 8 tiles are asked to stay in L2 until the next token.
template <int N, int K>
__device__ inline void load_matrix(RingWriter& ring, const half* matrix, int kept = 0) {
  Share<N> share;
#pragma unroll 1
  for (int tile = 0; tile < Share<N>::TILES; ++tile) {
    int rows = max(0, min(8, share.count - 8 * tile));
#pragma unroll 1
    for (int column = 0; column < K; column += C) {
      const half* first = matrix + size_t(share.first + 8 * tile) * K + column;
      ring.fill({first, rows, min(C, K - column), K, tile * kept % 8 < kept && kept > 0});
    }
  }
}

template <int N, int K>
__device__ inline void load_linear(RingWriter& ring, const Linear<N, K>& linear) {
  load_matrix<N, K>(ring, &linear.weight[0][0]);
}

__device__ inline void load_for_token(RingWriter& ring, const Layer* layers, const half* head, const Cache& cache,
                                      int position) {
  for (int layer = 0; layer < LAYERS; ++layer) {
    load_linear(ring, layers[layer].qkv);
    cache.for_own_tiles(layer, position, [&](const CacheTile& tile) {
      int old = min(KEYS, position - tile.number * KEYS);
      ring.fill({tile.keys, old > 0, old * D, 0, CACHE_STAYS});
      ring.fill({tile.values, old > 0, old * D, 0, CACHE_STAYS});
    });
    load_linear(ring, layers[layer].proj);
    load_linear(ring, layers[layer].up);
    load_linear(ring, layers[layer].down);
  }
  load_matrix<VOCABULARY, C>(ring, head, HEAD_KEPT);
}

static_assert(SLOTS <= 4 * LAYERS + Share<VOCABULARY>::TILES, "the loader could read keys that are not written yet");
