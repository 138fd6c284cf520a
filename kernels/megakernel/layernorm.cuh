// LayerNorm is not a stage of its own. Every block receives the whole residual stream anyway, so each normalizes it on
// the way into the product. The same small sum is repeated on every SM, and a hand-off is saved.
#pragma once
#include "common/reduce.cuh"
#include "megakernel/linear.cuh"

struct Moments {
  float mean;
  float variance;
  float scale;
};

// Finds the mean and the variance in one pass, to save a barrier. The variance is then a difference, which loses its
// digits where the mean is large beside the deviation. So `normalized` subtracts such a mean, and calls this again.
__device__ inline Moments moments_of(const Inputs<C>& inputs, WarpState& state) {
  float sum = 0.0f;
  float squares = 0.0f;
#pragma unroll
  for (const auto& pack : inputs.values) {
    for (float value : pack.at) {
      sum += value;
      squares += value * value;
    }
  }
  auto& moments = state.next_scratch().moments;
  float2 of_warp = {warp_sum(sum), warp_sum(squares)};
  if (lane() == 0) {
    moments[warp()] = of_warp;
  }
  sync_with_epilogue();  // every warp's moments are there before they are added up
  float2 total = {};
#pragma unroll
  for (int other = 0; other < CONSUMERS; ++other) {
    total = {total.x + moments[other].x, total.y + moments[other].y};
  }
  float mean = total.x * (1.0f / C);
  float variance = total.y * (1.0f / C) - mean * mean;
  return {mean, variance, rsqrtf(fmaxf(variance, 0.0f) + float(EPSILON))};
}

__device__ inline auto normalized(const StreamMailbox& stream, const float* gain, const float* bias, WarpState& state) {
  return [&stream, gain, bias, &state](Inputs<C>& inputs) {
    Pack<4, float> gains[SEGMENT_PACKS];
    Pack<4, float> biases[SEGMENT_PACKS];
#pragma unroll
    for (int p = 0; p < SEGMENT_PACKS; ++p) {
      gains[p] = load_pack<4>(gain + max(inputs.columns[p], 0));
      biases[p] = load_pack<4>(bias + max(inputs.columns[p], 0));
    }
    keep_loads_above();
    state.wait_before_polling();
    stream.receive(inputs.values, inputs.columns, state.spin);

    Moments moments = moments_of(inputs, state);
    // Every warp has the same moments, so all take the same branch. The vote tells the compiler that none diverges.
    if (__any_sync(ALL_LANES, moments.mean * moments.mean > 16.0f * moments.variance)) {
#pragma unroll
      for (int p = 0; p < SEGMENT_PACKS; ++p) {
        for (float& value : inputs.values[p].at) {
          value -= inputs.columns[p] == NO_INDEX ? 0.0f : moments.mean;
        }
      }
      moments = moments_of(inputs, state);
    }

#pragma unroll
    for (int p = 0; p < SEGMENT_PACKS; ++p) {
      for (int i = 0; i < 4; ++i) {
        float& value = inputs.values[p].at[i];
        value = (value - moments.mean) * moments.scale * gains[p].at[i] + biases[p].at[i];
      }
    }
  };
}
