// The rows of a strip of sums, for the epilogues that reduce them.
#pragma once
#include "matmul/wgmma_tiles.cuh"

// A lane holds parts of two rows of a strip: `part` 0 is row lane / 4, and `part` 1 lies 8 below. Four lanes share
// them.
__device__ inline int row_of(int part) {
  return lane_in_warp() / 4 + 8 * part;
}

__device__ inline float row_maximum(const Strip& strip, int part) {
  float largest = MINUS_INFINITY;
#pragma unroll
  for (int j = 0; j < BLOCK_N / 8; ++j) {
    largest = fmaxf(largest, fmaxf(strip[j][2 * part], strip[j][2 * part + 1]));
  }
  largest = fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, 1));
  return fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, 2));
}

__device__ inline float sum_of_four_lanes(float value) {
  value += __shfl_xor_sync(0xffffffff, value, 1);
  return value + __shfl_xor_sync(0xffffffff, value, 2);
}
