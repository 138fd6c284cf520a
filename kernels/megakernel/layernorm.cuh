// LayerNorm is no stage of its own. Every block receives the whole residual stream anyway, so each normalizes it on
// the way into the product: the same small sum is done once an SM, and a hand-off is saved.
#pragma once
#include "common/reduce.cuh"
#include "megakernel/linear.cuh"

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

    // Both moments in one pass, to save a barrier. That is exact enough where the mean is small beside the deviation.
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
    float scale = rsqrtf(fmaxf(total.y * (1.0f / C) - mean * mean, 0.0f) + float(EPSILON));

#pragma unroll
    for (int p = 0; p < LINE_PACKS; ++p) {
      for (int i = 0; i < 4; ++i) {
        float& value = inputs.values[p].at[i];
        value = (value - mean) * scale * gains[p].at[i] + biases[p].at[i];
      }
    }
  };
}
