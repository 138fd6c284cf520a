// y = W x + bias, for this block's rows of W. The warps split the sum over K, so each waits only for its own inputs.
// While those are on their way, the weights move from the ring into registers. When they arrive, all that is left to
// do is a few mma instructions, one barrier, and a sum over the warps.
#pragma once
#include "megakernel/worker.cuh"

// Of each panel a warp owns CHUNKS adjacent chunks of 32 columns. Its lanes fetch those inputs in packs of four.
constexpr int CHUNKS = parts_of(C, 32 * WARPS);
constexpr int PANEL_PACKS = parts_of(8 * CHUNKS, 32);

template <int K>
__device__ inline bool has_column(int panel, int column) {
  constexpr bool always = K % C == 0 && 32 * CHUNKS * WARPS == C;
  return always || (column < C && panel * C + column < K);
}

// The inputs that one lane fetches.
template <int K>
struct Inputs {
  static constexpr int PACKS = panels_of(K) * PANEL_PACKS;
  Pack<4, float> values[PACKS];
  int columns[PACKS];  // of each pack's first value, or NOWHERE

  __device__ Inputs() {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      int panel = p / PANEL_PACKS;
      int pack = p % PANEL_PACKS * 32 + lane();
      int column = 32 * CHUNKS * warp() + 4 * pack;
      columns[p] = pack < 8 * CHUNKS && has_column<K>(panel, column) ? panel * C + column : NOWHERE;
    }
  }

  // Of 8 adjacent inputs, the pairs go to shared memory in the order 0, 2, 1, 3, as Panel::times wants them.
  __device__ void share_with_warp(half* shared) const {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      if (columns[p] != NOWHERE) {
        unsigned* pairs = reinterpret_cast<unsigned*>(shared + columns[p]) - lane() % 2;
        pairs[0] = pack_halves(values[p].at[0], values[p].at[1]);
        pairs[2] = pack_halves(values[p].at[2], values[p].at[3]);
      }
    }
    __syncwarp();  // the warp's inputs are all there before its lanes read them
  }
};

// The simplest source of inputs. The others are in layernorm.cuh and attention.cuh.
template <int K>
__device__ inline auto received(const Mailbox<K>& mailbox, Worker& worker) {
  return [&](Inputs<K>& inputs) { mailbox.receive(inputs.values, inputs.columns, worker.patience); };
}

// One panel of a tile, in registers. Of each of the warp's chunks, a lane holds 8 adjacent halves of row lane / 4.
template <int K>
struct Panel {
  uint4 chunks[CHUNKS];

  __device__ static int column(int chunk) {
    return 32 * (CHUNKS * warp() + chunk) + lane() % 4 * 8;
  }

  __device__ void take(int panel, Worker& worker) {
    const half* row = worker.ring.take(worker.patience) + lane() / 4 * SLOT_ROW;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      chunks[c] = has_column<K>(panel, column(c)) ? *reinterpret_cast<const uint4*>(row + column(c)) : uint4{};
    }
    worker.ring.give_back();
  }

  // mma wants 16 rows of 16 weights, and a chunk is 8 rows of 32. So a lane's pairs 1 and 3 pose as a row 8 further
  // down, and their inputs as the next column. The row's sum is then on the diagonal of the lane's four results.
  __device__ float times(const half* inputs, int panel) const {
    float sum = 0.0f;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const half* own = inputs + panel * C + column(c) + lane() / 4 % 2 * 4;
      uint2 x = has_column<K>(panel, column(c)) ? *reinterpret_cast<const uint2*>(own) : uint2{};
      float results[4] = {};
      mma(results, {chunks[c].x, chunks[c].y, chunks[c].z, chunks[c].w}, x.x, x.y);
      sum += results[0] + results[3];
    }
    return sum;
  }
};

// `fetch` fills a lane's Inputs. `finish` is given each row's number, its number within the block, and its result.
template <int N, int K, class Fetch, class Finish>
__device__ inline void product(const float* bias, Fetch fetch, Finish finish, Worker& worker) {
  constexpr int PANELS = panels_of(K);
  constexpr int TILES = Share<N>::TILES;
  constexpr int EARLY = smaller(smaller(TILES, BAND / 8), EARLY_CHUNKS / (PANELS * CHUNKS));
  Share<N> share;
  auto bias_of = [&](int row) { return bias && row < share.count ? bias[share.first + row] : 0.0f; };

  float own_bias = bias_of(threadIdx.x);
  Panel<K> early[larger(EARLY, 1)][PANELS];
#pragma unroll
  for (int i = 0; i < EARLY * PANELS; ++i) {
    early[i / PANELS][i % PANELS].take(i % PANELS, worker);
  }
  worker.stopwatch.note(WEIGHTS_HERE);

  Inputs<K> inputs;
  fetch(inputs);
  inputs.share_with_warp(worker.shared.inputs);
  worker.stopwatch.note(INPUTS_HERE);

  float early_sums[larger(EARLY, 1)] = {};
#pragma unroll
  for (int i = 0; i < EARLY * PANELS; ++i) {
    early_sums[i / PANELS] += early[i / PANELS][i % PANELS].times(worker.shared.inputs, i % PANELS);
  }

  for (int first = 0; first < 8 * TILES; first += BAND) {
    auto& sums = worker.next_board().sums;
    auto post = [&](int tile, float sum) {
      if (lane() % 4 == 0) {
        sums[warp()][8 * tile + lane() / 4] = sum;
      }
    };
    if (first == 0) {
#pragma unroll
      for (int tile = 0; tile < EARLY; ++tile) {
        post(tile, early_sums[tile]);
      }
    }
#pragma unroll 1
    for (int tile = first == 0 ? EARLY : 0; tile < min(BAND / 8, TILES - first / 8); ++tile) {
      float sum = 0.0f;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        Panel<K> late;
        late.take(panel, worker);
        sum += late.times(worker.shared.inputs, panel);
      }
      post(tile, sum);
    }
    sync_workers();  // every warp's sums are there before they are added up

    int row = first + threadIdx.x;
    if (threadIdx.x < BAND && row < share.count) {
      float sum = first == 0 ? own_bias : bias_of(row);
#pragma unroll
      for (int other = 0; other < WARPS; ++other) {
        sum += sums[other][threadIdx.x];
      }
      finish(share.first + row, row, sum);
    }
  }
  worker.stopwatch.note(OUTPUTS_SENT);
}

template <int N, int K, class Fetch, class Finish>
__device__ inline void linear(const Linear<N, K>& weights, Fetch fetch, Finish finish, Worker& worker) {
  product<N, K>(weights.bias, fetch, finish, worker);
}
