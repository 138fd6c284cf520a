// What the mma.sync variants share: filling a stage of shared memory, multiplying it, and storing the result.
//
// A block owns a BLOCK_M x BLOCK_N patch of y, and its WARPS_M x WARPS_N warps each own a part of it, in registers.
// threadIdx is (lane, warp column, warp row).
#pragma once
#include "common/copy.cuh"
#include "common/epilogue.cuh"
#include "common/pack.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int WARP_M = BLOCK_M / WARPS_M;
constexpr int WARP_N = BLOCK_N / WARPS_N;
constexpr int ROW_PACKS = BLOCK_K / 8;          // a pack is 16 bytes
constexpr int COPY_ROWS = THREADS / ROW_PACKS;  // how many rows the block copies at a time
static_assert(BLOCK_M % (16 * WARPS_M) == 0 && BLOCK_N % (16 * WARPS_N) == 0, "a warp owns whole 16 x 16 blocks");
static_assert(BLOCK_M % COPY_ROWS == 0 && BLOCK_N % COPY_ROWS == 0, "every thread copies equally many packs");

// BLOCK_K columns of the block's rows of x and w, swizzled.
struct Stage {
  half x[BLOCK_M * BLOCK_K];
  half w[BLOCK_N * BLOCK_K];
};

// A warp's sums, as 16 x 8 fragments.
using Sums = float[WARP_M / 16][WARP_N / 8][4];

// Of two adjacent fragments, a lane holds columns 2p, 2p + 1, 2p + 8 and 2p + 9, which would take two narrow stores.
// So w's rows are shuffled on their way in, to make those four the adjacent columns 4p to 4p + 3 of y.
__device__ inline int shuffled(unsigned row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

// Copies the columns from k on. Columns past K become zeros. Rows past the end repeat the last, and are never stored.
template <auto copy>
__device__ inline void fill(Stage& stage, const half* x, const half* w, int m, int n, int k, int M, int N, int K) {
  unsigned thread = (threadIdx.z * WARPS_N + threadIdx.y) * 32 + threadIdx.x;
  int column = thread % ROW_PACKS * 8;
  bool exists = k + column < K;
  x += size_t(m) * K + (exists ? k + column : 0);
  w += size_t(n) * K + (exists ? k + column : 0);
#pragma unroll
  for (int done = 0; done < BLOCK_M; done += COPY_ROWS) {
    int row = done + thread / ROW_PACKS;
    copy(stage.x + swizzled<BLOCK_K>(row, column), x + min(row, M - 1 - m) * K, exists);
  }
#pragma unroll
  for (int done = 0; done < BLOCK_N; done += COPY_ROWS) {
    int row = done + thread / ROW_PACKS;
    copy(stage.w + swizzled<BLOCK_K>(row, column), w + min(shuffled(row), N - 1 - n) * K, exists);
  }
}

// Each operand is loaded once, and used by a whole row or column of the warp's fragments.
__device__ inline void multiply(Sums& sums, const Stage& stage) {
#pragma unroll
  for (int k = 0; k < BLOCK_K; k += 16) {
    unsigned a[WARP_M / 16][4];
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) {
      load_a<BLOCK_K>(a[i], stage.x, threadIdx.z * WARP_M + 16 * i, k);
    }
#pragma unroll
    for (int j = 0; j < WARP_N / 16; ++j) {
      unsigned b[4];
      load_b<BLOCK_K>(b, stage.w, threadIdx.y * WARP_N + 16 * j, k);
#pragma unroll
      for (int i = 0; i < WARP_M / 16; ++i) {
        mma(sums[i][2 * j], a[i], b[0], b[1]);
        mma(sums[i][2 * j + 1], a[i], b[2], b[3]);
      }
    }
  }
}

// Adds the bias, applies the epilogue, and stores four adjacent elements at a time.
__device__ inline void store(Out* y, const Sums& sums, const float* bias, int m, int n, int M, int N) {
  int first_row = m + threadIdx.z * WARP_M + threadIdx.x / 4;
  int first_column = n + threadIdx.y * WARP_N + threadIdx.x % 4 * 4;
#pragma unroll
  for (int j = 0; j < WARP_N / 16; ++j) {
    int column = first_column + 16 * j;
    if (column >= N) {
      break;
    }
    Pack<4, float> biases = load_pack<4>(bias + column);
    // The old values are all read before the first store, which the compiler would not move a load across.
    Pack<4, Out> packs[WARP_M / 8];
#pragma unroll
    for (int i = 0; i < WARP_M / 8; ++i) {
      packs[i] = load_pack<4>(y + size_t(min(first_row + 8 * i, M - 1)) * N + column);
    }
#pragma unroll
    for (int i = 0; i < WARP_M / 8; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        packs[i].at[e] = finish(sums[i / 2][2 * j + e / 2][i % 2 * 2 + e % 2], biases.at[e], packs[i].at[e]);
      }
      if (first_row + 8 * i < M) {
        store_pack(y + size_t(first_row + 8 * i) * N + column, packs[i]);
      }
    }
  }
}
