// How wgmma.cu divides y among blocks and warps, and what it keeps in shared memory.
#pragma once
#include "common/cluster.cuh"
#include "common/wgmma.cuh"

constexpr int BLOCK_K = 64;                     // a row of a tile is 128 bytes: the widest swizzle
constexpr int TEAM = PINGPONG ? 1 : CONSUMERS;  // the warpgroups that work on one tile
constexpr int SLABS = BLOCK_M / TEAM / 64;      // a warpgroup's part of a tile, in wgmmas of 64 rows
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
static_assert(BLOCK_M == SLABS * TEAM * 64, "a warpgroup owns whole slabs of 64 rows");

// A warp's 16 rows of a slab, as 16 x 8 fragments.
using Strip = float[BLOCK_N / 8][4];

struct Stage {
  half x[BLOCK_M * BLOCK_K];
  half w[BLOCK_N * BLOCK_K];
};

// 16 rows of 128 bytes of y, swizzled, which wait in shared memory for the TMA to store them.
struct EpilogueTile {
  half at[16 * 64];
};

struct Shared {
  Stage stages[STAGES];
  EpilogueTile epilogue_tiles[4 * CONSUMERS][EPILOGUE_TILES];
  MBarrier full[STAGES];     // the stage's tiles have landed
  MBarrier empty[STAGES];    // every warp that reads the stage, in the whole cluster, has left it
  MBarrier turn[CONSUMERS];  // the tensor cores are this consumer's
};

extern __shared__ __align__(1024) Shared shared[];

// A function that does nothing: the default for an optional callback.
struct Nothing {
  template <class... Arguments>
  __device__ void operator()(const Arguments&...) const {
  }
};

// The result is the same in every lane. The shuffle tells the compiler so, and it then keeps addresses in the warp's
// uniform registers.
__device__ inline int warp_in_block() {
  return __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
}

__device__ inline int lane_in_warp() {
  return threadIdx.x % 32;
}

// The tiles of this block, in order. The blocks of a cluster take tiles that lie one above the other, and so need the
// same rows of w. Clusters go down GROUP tiles before they move right, as the blocks of rasterized.cu do.
struct Tiles {
  static constexpr unsigned GROUP = 32 / CLUSTER;
  unsigned rows, columns;

  __device__ Tiles(int M, int N) : rows((M - 1) / (CLUSTER * BLOCK_M) + 1), columns((N - 1) / BLOCK_N + 1) {
  }

  __device__ unsigned number(int index) const {
    return blockIdx.x / CLUSTER + index * (gridDim.x / CLUSTER);
  }

  __device__ bool has(int index) const {
    return number(index) < rows * columns;
  }

  // The first row and column of the block's tile number `index`.
  __device__ int2 corner(int index) const {
    unsigned first_row = number(index) / (GROUP * columns) * GROUP;
    unsigned height = min(GROUP, rows - first_row);  // the last group may be short
    unsigned in_group = number(index) - first_row * columns;
    unsigned row = (first_row + in_group % height) * CLUSTER + blockIdx.x % CLUSTER;
    return make_int2(row * BLOCK_M, in_group / height * BLOCK_N);
  }
};
