// The KV cache, cut into tiles of KEYS positions of one head. A tile always belongs to the same block, which alone
// writes it and reads it.
#pragma once
#include "common/mask.cuh"
#include "megakernel/shape.cuh"

struct CacheTile {
  half* keys;
  half* values;
  int head;
  int number;  // the tile's index within its head
  int count;   // how many of its keys are from earlier tokens
};

struct Cache {
  half* keys;  // of this row of the batch, in the first layer: (H, S, D)
  half* values;
  size_t layer_stride;
  int S;
  int window;
  int sinks;

  __device__ VisibleKeys tiles_seen_from(int position) const {
    return visible_tiles(position, position, window, sinks, KEYS);
  }

  // Calls `work` for each of this block's tiles in which the token at `position` sees a key.
  template <class Work>
  __device__ void for_own_tiles(int layer, int position, Work work) const {
    VisibleKeys seen = tiles_seen_from(position);
    for (int index = blockIdx.x; index < (position / KEYS + 1) * H; index += BLOCKS) {
      int number = index / H;
      int head = index % H;
      if (number < seen.sink_count || number >= seen.window_start) {
        size_t offset = layer * layer_stride + (size_t(head) * S + number * KEYS) * D;
        work(CacheTile{keys + offset, values + offset, head, number, min(position - number * KEYS, KEYS)});
      }
    }
  }
};
