// y = W x + bias, for this block's rows of W. The consumer warps split the sum over K, so each waits only for its own
// inputs. While those are on their way, the weights move from the ring into registers. When they arrive, all that is
// left to do is a few mma instructions, one barrier, and the epilogue warp's sum over the consumers.
#pragma once
#include "megakernel/codes.cuh"
#include "megakernel/tile.cuh"

// A consumer's lanes fetch the inputs of its chunks in packs of four.
constexpr int SEGMENT_PACKS = ceil_div(8 * CHUNKS, 32);

// The inputs that one lane fetches. The epilogue warp's lanes have none.
template <int K>
struct Inputs {
  static constexpr int PACKS = K / C * SEGMENT_PACKS;
  Pack<4, float> values[PACKS];
  int columns[PACKS];  // of each pack's first value, or NO_INDEX

  __device__ Inputs() {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      int pack = p % SEGMENT_PACKS * 32 + lane();
      int column = 32 * CHUNKS * warp() + 4 * pack;
      columns[p] = pack < 8 * CHUNKS && column < C ? p / SEGMENT_PACKS * C + column : NO_INDEX;
    }
  }

  // Of 8 adjacent inputs, the pairs go to shared memory in the order 0, 2, 1, 3, as `Operands` wants them.
  __device__ void share_with_warp(half (&shared)[MAX_SEGMENTS][INPUT_STRIDE]) const {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      if (columns[p] != NO_INDEX) {
        int segment = p / SEGMENT_PACKS;
        unsigned* pairs = reinterpret_cast<unsigned*>(&shared[segment][columns[p] - segment * C]) - lane() % 2;
        pairs[0] = pack_halves(values[p].at[0], values[p].at[1]);
        pairs[2] = pack_halves(values[p].at[2], values[p].at[3]);
      }
    }
    __syncwarp();  // the warp's inputs are all there before its lanes read them
  }
};

// The simplest source of inputs. The others are in layernorm.cuh and attention.cuh.
template <int K>
__device__ inline auto received(const Mailbox<K>& mailbox, WarpState& state) {
  return [&](Inputs<K>& inputs) {
    state.wait_before_polling();
    mailbox.receive(inputs.values, inputs.columns, state.spin);
  };
}

// The epilogue warp runs this. A lane finishes one row of each band.
template <int SEGMENTS, int TILES, class Bias, class Finish>
__device__ inline void finish_rows(int count, float first_bias, Bias bias_of, Finish finish, WarpState& state) {
  constexpr int BAND_ROWS = 8 * BAND_TILES / SEGMENTS;
#pragma unroll 1
  for (int band = 0; band < ceil_div(TILES, BAND_TILES); ++band) {
    int row = band * BAND_ROWS + lane();
    float sum = band == 0 ? first_bias : bias_of(row);
    auto& sums = state.next_scratch().sums;
    sync_with_epilogue();  // every consumer's sums are there before they are added up
    if (lane() < BAND_ROWS && row < count) {
#pragma unroll
      for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
        float of_consumer = -0.0f;
        for (float part : load_pack<SEGMENTS>(&sums[consumer][SEGMENTS * lane()]).at) {
          of_consumer += part;
        }
        sum += of_consumer;
      }
      finish(row, sum);
    }
  }
}

// Quantized weights become halves if there is room and time for that before the inputs come.
template <int SEGMENTS, int TILES, int WEIGHT_BITS>
__device__ inline auto tiles_for() {
  using Halves = HalfTiles<SEGMENTS, TILES, WEIGHT_BITS>;
  if constexpr (WEIGHT_BITS == 16 || Halves::EARLY == TILES) {
    return Halves();
  } else {
    return CodeTiles<SEGMENTS, TILES, WEIGHT_BITS>();
  }
}

// `fetch` fills a lane's Inputs. `finish` is given each row's number, its number within the block, and its result.
template <int N, int K, int WEIGHT_BITS = HEAD_BITS, class Fetch, class Finish>
__device__ inline void product(const float* bias, Fetch fetch, Finish finish, WarpState& state) {
  constexpr int TILES = tiles_of<N, K>;
  OwnRows<N> rows;
  auto bias_of = [&](int row) { return bias && row < rows.count ? bias[rows.first + row] : 0.0f; };

  decltype(tiles_for<K / C, TILES, WEIGHT_BITS>()) tiles;
  float first_bias = 0.0f;
  if (state.is_epilogue) {
    first_bias = bias_of(lane());
    tiles = {};  // it never reads them, but unset registers would stay reserved through the whole loop
  } else {
    tiles.take_early(state);
  }
  state.stopwatch.record(WEIGHTS_READY);

  Inputs<K> inputs;
  fetch(inputs);
  state.stopwatch.record(INPUTS_READY);

  if (state.is_epilogue) {
    auto finish_row = [&](int row, float y) { finish(rows.first + row, row, y); };
    finish_rows<K / C, TILES>(rows.count, first_bias, bias_of, finish_row, state);
  } else {
    inputs.share_with_warp(state.shared.inputs);
    tiles.multiply(state);
  }
  state.delay_next_poll(PAUSE);
  state.stopwatch.record(OUTPUTS_SENT);
}

template <int N, int K, class Fetch, class Finish>
__device__ inline void linear(const Linear<N, K>& weights, Fetch fetch, Finish finish, WarpState& state) {
  product<N, K, BITS>(weights.bias, fetch, finish, state);
}
