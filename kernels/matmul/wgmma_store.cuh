// The epilogue of wgmma.cu. A warp packs its sums into small epilogue tiles in shared memory, and the TMA stores each
// one to y while the warp goes on. Every warp has its own epilogue tiles, so no warp waits for another.
#pragma once
#include "common/epilogue.cuh"
#include "matmul/wgmma_tiles.cuh"

// In an epilogue tile of floats, this lane's pair of fragment j: in its upper row (part 0), or 8 below (part 1).
__device__ inline float2& pair_of_floats(EpilogueTile& tile, int j, int part) {
  int lane = lane_in_warp();
  int in_halves = swizzled<64>(lane / 4, 16 * j + lane % 4 * 4) + part * 8 * 64;
  return *reinterpret_cast<float2*>(tile.at + in_halves);
}

// Fills a strip's epilogue tile number `index`: 64 columns as halves, or 32 as floats.
template <class Element>
__device__ inline void pack(EpilogueTile& tile, const Strip& strip, int index) {
  int lane = lane_in_warp();
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if constexpr (sizeof(Element) == 2) {
      const float* left = strip[8 * index + 2 * j];
      const float* right = strip[8 * index + 2 * j + 1];
      store_matrices(tile.at + swizzled<64>(lane % 16, 16 * j + lane / 16 * 8),
                     {pack_halves(left[0], left[1]), pack_halves(left[2], left[3]), pack_halves(right[0], right[1]),
                      pack_halves(right[2], right[3])});
    } else {
      const float* fragment = strip[4 * index + j];
      pair_of_floats(tile, j, 0) = make_float2(fragment[0], fragment[1]);
      pair_of_floats(tile, j, 1) = make_float2(fragment[2], fragment[3]);
    }
  }
}

// A warp's ring of epilogue tiles.
struct Outbox {
  EpilogueTile* epilogue_tiles = shared->epilogue_tiles[warp_in_block() % (4 * CONSUMERS)];
  unsigned sent = 0;

  // Stores the strip whose corner is y[m][n]. `on_tile` is called with each epilogue tile and its first column.
  template <class Element, int KIND = NO_EPILOGUE, class OnTile = Nothing>
  __device__ void send(const TensorMap& y, Strip& strip, int m, int n, OnTile on_tile = {}) {
    constexpr int COLUMNS = 128 / sizeof(Element);
    static_assert(BLOCK_N % COLUMNS == 0, "a tile of y holds whole epilogue tiles");
#pragma unroll
    for (int index = 0; index < BLOCK_N / COLUMNS; ++index) {
      if (KIND == GELU_EPILOGUE) {
#pragma unroll
        for (int j = 0; j < COLUMNS / 8; ++j) {
#pragma unroll
          for (float& sum : strip[index * COLUMNS / 8 + j]) {
            sum = fast_gelu(sum);
          }
        }
      }
      EpilogueTile& tile = epilogue_tiles[sent++ % EPILOGUE_TILES];
      wait_for_stores<EPILOGUE_TILES - 1>();
      __syncwarp();  // the TMA has read what this tile held before
      pack<Element>(tile, strip, index);
      publish_shared_writes();
      __syncwarp();  // the tile is whole before the TMA reads it
      if (lane_in_warp() == 0) {
        if (KIND == RESIDUAL_EPILOGUE) {
          start_tile_add(y, &tile, m, n + index * COLUMNS);
        } else {
          start_tile_store(y, &tile, m, n + index * COLUMNS);
        }
        close_store_group();
      }
      on_tile(tile, n + index * COLUMNS);
    }
  }
};
