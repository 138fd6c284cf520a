// LayerNorm is no stage of its own. Every block receives the whole residual stream anyway, so each normalizes it on
// the way into the product: the same small sum is done once an SM, and a hand-off is saved.
#pragma once
#include "common/reduce.cuh"
#include "megakernel/linear.cuh"

struct Moments {
  float mean;
  float variance;
  float scale;
};

// Both moments in one pass, to save a barrier. The variance is then a difference, which loses its digits where the mean
// is large beside the deviation. So `normalized` takes such a mean out, and asks again.
__device__ inline Moments moments_of(const Inputs<C>& inputs, Crew& crew) {
  float sum = 0.0f;
  float squares = 0.0f;
#pragma unroll
  for (const auto& pack : inputs.values) {
    for (float value : pack.at) {
      sum += value;
      squares += value * value;
    }
  }
  auto& moments = crew.next_board().moments;
  float2 of_warp = {warp_sum(sum), warp_sum(squares)};
  if (lane() == 0) {
    moments[warp()] = of_warp;
  }
  sync_crew();  // every warp's moments are there before they are added up
  float2 total = {};
#pragma unroll
  for (int other = 0; other < WORKERS; ++other) {
    total = {total.x + moments[other].x, total.y + moments[other].y};
  }
  float mean = total.x * (1.0f / C);
  float variance = total.y * (1.0f / C) - mean * mean;
  return {mean, variance, rsqrtf(fmaxf(variance, 0.0f) + float(EPSILON))};
}

__device__ inline auto normalized(const StreamMail& stream, const float* gain, const float* bias, Crew& crew) {
  return [&stream, gain, bias, &crew](Inputs<C>& inputs) {
    Pack<4, float> gains[LINE_PACKS];
    Pack<4, float> biases[LINE_PACKS];
#pragma unroll
    for (int p = 0; p < LINE_PACKS; ++p) {
      gains[p] = load_pack<4>(gain + max(inputs.columns[p], 0));
      biases[p] = load_pack<4>(bias + max(inputs.columns[p], 0));
    }
    keep_loads_above();
    crew.wait_for_mail_time();
    stream.receive(inputs.values, inputs.columns, crew.patience);

    Moments moments = moments_of(inputs, crew);
    // Every warp has the same moments, so all go the same way. The vote tells the compiler that no warp is split.
    if (__any_sync(ALL_LANES, moments.mean * moments.mean > 16.0f * moments.variance)) {
#pragma unroll
      for (int p = 0; p < LINE_PACKS; ++p) {
        for (float& value : inputs.values[p].at) {
          value -= inputs.columns[p] == NOWHERE ? 0.0f : moments.mean;
        }
      }
      moments = moments_of(inputs, crew);
    }

#pragma unroll
    for (int p = 0; p < LINE_PACKS; ++p) {
      for (int i = 0; i < 4; ++i) {
        float& value = inputs.values[p].at[i];
        value = (value - moments.mean) * moments.scale * gains[p].at[i] + biases[p].at[i];
      }
    }
  };
}
