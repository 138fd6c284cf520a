// One row of logits, held in the registers of a block of 1024 threads. A thread owns every 1024th token.
#pragma once
#include "common/overflow.cuh"
#include "common/reduce.cuh"

constexpr int THREADS = 1024;
using Row = float[PER_THREAD];

__device__ inline int token_of(int slot) {
  return slot * THREADS + threadIdx.x;
}

// The padding after the V real logits holds zeros, which would beat a row of negative ones.
__device__ inline void load_row(Row& row, const float* logits, int V, int P) {
  const float* own = logits + size_t(blockIdx.x) * P + threadIdx.x;
#pragma unroll
  for (int slot = 0; slot < PER_THREAD; ++slot) {
    row[slot] = token_of(slot) < V ? own[slot * THREADS] : MINUS_INFINITY;
  }
}

// For logits that have overflowed. The row gets a valid token but keeps its position, which is how the host finds out.
__device__ inline void hold_row(int* tokens, int position, int S) {
  if (threadIdx.x == 0 && position < S) {
    tokens[size_t(blockIdx.x) * S + position] = 0;
  }
}

// The best that one thread has seen. Of equal values, the lowest token wins.
struct Best {
  float value = MINUS_INFINITY;
  int token = 0;

  __device__ void consider(float candidate, int slot) {
    if (candidate > value) {
      value = candidate;
      token = token_of(slot);
    }
  }

  // Appends the block's best token at `position`. A float holds a token id exactly, so block_max can compare ids too.
  __device__ void append(int* tokens, int* positions, int position, int S) const {
    bool wins = value == block_max(value);
    int winner = -block_max(wins ? float(-token) : MINUS_INFINITY);
    if (threadIdx.x == 0) {
      tokens[size_t(blockIdx.x) * S + position] = winner;
      positions[blockIdx.x] = position;
    }
  }
};
