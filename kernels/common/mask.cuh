// A query sees itself, the `window` keys before it, and the first `sinks` keys. It never sees a later key.
#pragma once

// A softmax's running maximum before it has seen a key. It is finite, so that a difference of two is never NaN.
constexpr float INITIAL_MAXIMUM = -1e30f;

__device__ inline bool is_visible(int key, int query, int window, int sinks) {
  return key <= query && (key >= query - window || key < sinks);
}

// The visible keys as a list, for a loop that skips the hidden ones: first the sinks, then the window.
struct VisibleKeys {
  int sink_count;
  int window_start;
  int count;

  __device__ VisibleKeys(int query, int window, int sinks) {
    window_start = max(query - window, 0);
    sink_count = min(sinks, window_start);
    count = sink_count + query - window_start + 1;
  }

  __device__ int operator[](int index) const {
    return index < sink_count ? index : index - sink_count + window_start;
  }
};

// The same list for a tile of queries: each tile of keys that any of them sees.
__device__ inline VisibleKeys visible_tiles(int first_query, int last_query, int window, int sinks, int tile_keys) {
  int last_tile = last_query / tile_keys;
  int window_tile = max(first_query - window, 0) / tile_keys;
  return VisibleKeys(last_tile, last_tile - window_tile, (sinks + tile_keys - 1) / tile_keys);
}
