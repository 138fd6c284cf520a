// The running softmax of a warpgroup's 64 queries, on scores as wgmma leaves them.
// A lane has a part in two rows, 8 apart: `lower` is 0 or 1. Four adjacent lanes share them.
#pragma once
#include "common/reduce.cuh"

// Hides what the mask hides of a tile of scores. Only a tile on the diagonal or at the window's far edge has any.
// Rows and columns count from the lane's first score. They are constants, so a test is one instruction.
template <int FRAGMENTS>
__device__ inline void hide_keys(float (&scores)[FRAGMENTS][4], int first_query, int first_key, int window, int sinks) {
  int lane_query = first_query + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  int lane_key = first_key + threadIdx.x % 4 * 2;
  int diagonal = lane_query - lane_key;
  if (first_key + 8 * FRAGMENTS - 1 > first_query) {
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS; ++i) {
      int row = i / 2 % 2 * 8;
      int column = i / 4 * 8 + i % 2;
      if (column - row > diagonal) {
        scores[i / 4][i % 4] = MINUS_INFINITY;
      }
    }
  }
  if (first_key < first_query + 63 - window) {
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS; ++i) {
      int row = i / 2 % 2 * 8;
      int column = i / 4 * 8 + i % 2;
      if (column - row < diagonal - window && column >= sinks - lane_key) {
        scores[i / 4][i % 4] = MINUS_INFINITY;
      }
    }
  }
}

// A softmax may subtract any number from a row's scores, so long as nothing overflows. It need not be the maximum.
// So `shift` stays put until some score passes it by SLACK, and most tiles need no shuffle and no correction.
struct LazySoftmax {
  static_assert(SLACK < 16, "a weight can reach 2 to the power SLACK, which must fit in a half");
  float shift[2] = {-1e30f, -1e30f};  // not infinite: a window can hide every key so far, and inf - inf would be NaN
  float sum[2] = {};                  // of this lane's weights alone
  bool moved;                         // whether the last tile moved any of this warp's shifts
  float rescale[2];                   // and if so, the factor that corrects the earlier weights

  // Turns scores into weights, exp2(scale * score - shift).
  template <int FRAGMENTS>
  __device__ void weigh(float (&scores)[FRAGMENTS][4], float scale) {
    float highest[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      float even = MINUS_INFINITY;  // two chains, so that each instruction need not wait for the last
      float odd = MINUS_INFINITY;
#pragma unroll
      for (int n = 0; n < FRAGMENTS; ++n) {
        even = fmaxf(even, scores[n][2 * lower]);
        odd = fmaxf(odd, scores[n][2 * lower + 1]);
      }
      highest[lower] = fmaxf(even, odd) * scale;
    }
    moved = __any_sync(ALL_LANES, highest[0] - shift[0] > SLACK || highest[1] - shift[1] > SLACK);
    if (moved) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        float raised = fmaxf(shift[lower], warp_max<4>(highest[lower]));
        rescale[lower] = fast_exp2(shift[lower] - raised);
        shift[lower] = raised;
        sum[lower] *= rescale[lower];
      }
    }
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[n][i] = fast_exp2(scores[n][i] * scale - shift[i / 2]);
        sum[i / 2] += scores[n][i];
      }
    }
  }

  // Rescales the sum of the earlier tiles' weighted values to the current shift.
  template <int FRAGMENTS>
  __device__ void correct(float (&out)[FRAGMENTS][4]) const {
    if (moved) {
#pragma unroll
      for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          out[n][i] *= rescale[i / 2];
        }
      }
    }
  }
};
