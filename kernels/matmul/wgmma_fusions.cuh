// The fused epilogues of wgmma.cu, each of which saves the model a pass over memory. FUSION names one of them.
#pragma once
#include "common/pack.cuh"
#include "matmul/wgmma_rows.cuh"

#define FUSE_KV_CACHE 1
#define FUSE_CENTRED_LOGITS 2
#define FUSE_LOSS 3
#define JOIN_LOSSES 4
#define FUSE_LAYERNORM 5

constexpr float LOG2_E = 1.4426950409f;

#if FUSION == FUSE_KV_CACHE
// The product that makes q, k and v. It also stores the keys and values in the cache, which is (B, H, S, D).
KERNEL qkv_and_cache(MAP y, half* keys, half* values, MAP x, MAP w, const float* bias, int M, int N, int K, int T,
                     int S, int D) {
  int C = N / 3;
  multiply(x, w, bias, M, N, K, [&](Outbox& outbox, Strip& strip, int m, int n) {
    outbox.send<half, NO_EPILOGUE>(y, strip, m, n, [&](const EpilogueTile& tile, int first_column) {
      int in_tile = lane_in_warp() % 8 * 8;
      int column = first_column + in_tile;
      if (column < C || column >= N) {
        return;
      }
      half* cache = column < 2 * C ? keys : values;
      int c = column < 2 * C ? column - C : column - 2 * C;
#pragma unroll 1
      for (int row = lane_in_warp() / 8; row < min(16, M - m); row += 4) {
        size_t head = size_t((m + row) / T) * (C / D) + c / D;
        store_pack(cache + (head * S + (m + row) % T) * D + c % D, load_pack<8>(tile.at + swizzled<64>(row, in_tile)));
      }
    });
  });
}

#elif FUSION == FUSE_CENTRED_LOGITS
// Stores the logits in float16. GPT-2's lie near -90, where halves are 1/16 apart, which is too coarse. So each row of
// a tile is stored less its maximum, which goes to `offsets`, (tiles, M). The likely tokens then lie near 0, and keep
// their digits.
KERNEL centred_logits(MAP y, float* offsets, MAP x, MAP w, const float* bias, int M, int N, int K) {
  multiply(x, w, bias, M, N, K, [&](Outbox& outbox, Strip& strip, int m, int n) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      float largest = row_maximum(strip, part);
#pragma unroll
      for (int j = 0; j < BLOCK_N / 8; ++j) {
        strip[j][2 * part] -= largest;
        strip[j][2 * part + 1] -= largest;
      }
      if (lane_in_warp() % 4 == 0 && m + row_of(part) < M) {
        offsets[size_t(n / BLOCK_N) * M + m + row_of(part)] = largest;
      }
    }
    outbox.send<half>(y, strip, m, n);
  });
}

#elif FUSION == FUSE_LOSS
// A loss needs no logits in memory: only the target's, and two numbers for each row of each tile, (tiles, M): the
// maximum, and the sum of exp(logit - maximum).
KERNEL summed_logits(float* target_logits, float2* partials, const int* targets, MAP x, MAP w, const float* bias, int M,
                     int N, int K) {
  multiply(x, w, bias, M, N, K, [&](Outbox&, Strip& strip, int m, int n) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      int row = m + row_of(part);
      int target = row < M ? targets[row] - n - lane_in_warp() % 4 * 2 : -1;  // counted from this lane's first column
      float largest = row_maximum(strip, part);
      float total = 0.0f;
      float picked = 0.0f;
#pragma unroll
      for (int j = 0; j < BLOCK_N / 8; ++j) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          total += fast_exp2((strip[j][2 * part + e] - largest) * LOG2_E);
          picked = target == 8 * j + e ? strip[j][2 * part + e] : picked;
        }
      }
      total = sum_of_four_lanes(total);
      if (target >= 0 && target < BLOCK_N && target % 8 < 2) {
        target_logits[row] = picked;
      }
      if (lane_in_warp() % 4 == 0 && row < M) {
        partials[size_t(n / BLOCK_N) * M + row] = make_float2(largest, total);
      }
    }
  });
}

#elif FUSION == JOIN_LOSSES
// This runs after summed_logits. A thread merges the tiles of one row, as an online softmax does.
extern "C" __global__ void join_losses(float* losses, float* gaps, const float* target_logits, const float2* partials,
                                       int M, int tiles) {
  size_t row = thread_in_grid();
  if (row >= M) {
    return;
  }
  float largest = MINUS_INFINITY;
  float total = 0.0f;
#pragma unroll 16
  for (int tile = 0; tile < tiles; ++tile) {
    float2 partial = partials[size_t(tile) * M + row];
    float larger = fmaxf(largest, partial.x);
    total = total * __expf(largest - larger) + partial.y * __expf(partial.x - larger);
    largest = larger;
  }
  float gap = largest - target_logits[row];
  gaps[row] = gap;
  losses[row] = logf(total) + gap;
}

#elif FUSION == FUSE_LAYERNORM
#include "matmul/wgmma_norm.cuh"
#endif
