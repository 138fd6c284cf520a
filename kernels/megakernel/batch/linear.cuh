// y = x W^T + bias, for all the tokens and this block's rows of W. As in ../linear.cuh, the consumer warps split the
// sum over K, and have their weights in registers before the inputs come. New since ../linear.cuh: the tokens fill
// mma's first operand, so up to 16 cost what one does. They go from the mailbox straight into that operand's registers,
// and every consumer thread finishes a pair of results.
#pragma once
#include "megakernel/batch/state.cuh"

constexpr int CHUNKS = ceil_div(C, 32 * CONSUMERS);  // of 32 columns, that a warp owns of every C

constexpr bool CHUNKS_FIT = 32 * CHUNKS * CONSUMERS == C;

__device__ inline bool has_chunk(int chunk) {
  return CHUNKS_FIT || CHUNKS * warp() + chunk < C / 32;
}

// The number of one of this warp's chunks. Past the last, the last repeats, and its weights count as zeros.
__device__ inline int own_chunk(int chunk) {
  return has_chunk(chunk) ? CHUNKS * warp() + chunk : C / 32 - 1;
}

// The first of this lane's eight columns in that chunk.
__device__ inline int own_column(int chunk) {
  return 32 * own_chunk(chunk) + lane() % 4 * 8;
}

// A tile is C columns of 8 rows of weights. The odd rows lie in the slot's second half, and so in other banks.
template <int WEIGHT_BITS>
__device__ inline int place_in_slot(int row) {
  return row % 2 * SLOT_HALF + row / 2 * SEGMENT(WEIGHT_BITS);
}

// A word of a mailbox has one sender, and holds two floats, or four halves of the MLP's.
template <int N>
using OwnPairs = OwnRows<N, N == HIDDEN ? 4 : 2>;

template <int N>
constexpr int row_tiles = ceil_div(OwnPairs<N>::MAX_COUNT, 8);

// The producer's side: the tiles of this block's rows, first all those of the first C columns.
template <int N, int K, int WEIGHT_BITS = BITS>
__device__ inline void load_tile(RingWriter& ring, const half* weights, int tile, bool keep_in_l2) {
  constexpr int LENGTH = SEGMENT(WEIGHT_BITS);
  constexpr int STRIDE = K / C * LENGTH;
  OwnPairs<N> rows;
  int first = tile % row_tiles<N> * 8;
  int count = max(min(rows.count - first, 8), 0);
  const half* source = weights + size_t(rows.first + first) * STRIDE + tile / row_tiles<N> * LENGTH;
  ring.fill(count * LENGTH, [&](half* slot, MBarrier& full) {
#if BULK
    start_copies(slot + place_in_slot<WEIGHT_BITS>(lane()), source + lane() * STRIDE, LENGTH, full, keep_in_l2,
                 min(lane(), count - 1));
#else
    for (int row = 0; row < count; ++row) {
      start_copies(slot + place_in_slot<WEIGHT_BITS>(row), source + row * STRIDE, LENGTH, full, keep_in_l2);
    }
#endif
  });
}

// A warp's part of a tile.
struct Tile {
  uint4 chunks[CHUNKS];

  template <int WEIGHT_BITS>
  __device__ void read(const half* slot) {
    const half* row = slot + place_in_slot<WEIGHT_BITS>(lane() / 4);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      chunks[chunk] = load_eight<WEIGHT_BITS>(row, own_chunk(chunk), has_chunk(chunk));
    }
  }
};

template <int COUNT, int WEIGHT_BITS = BITS>
__device__ inline void take_tiles(Tile* tiles, Consumer& self) {
  constexpr int NOW = smaller(COUNT, SLOTS);
  if constexpr (COUNT > 0) {
    self.ring.take<NOW>([&](int i, const half* slot) { tiles[i].read<WEIGHT_BITS>(slot); }, self.spin);
    take_tiles<COUNT - NOW, WEIGHT_BITS>(tiles + NOW, self);
  }
}

// A warp's part of C columns of 8 tokens' inputs, as halves.
using Inputs = Pack<4, unsigned>[CHUNKS];

// A lane's two sums of a tile, for each octet of tokens. A sum does not care about the order of its terms, so eight
// adjacent halves pose as the scattered ones that mma expects. It takes their pairs 1 and 3 for a row 8 further down,
// so one mma with the matching weights is right in the upper rows, and another in the lower.
struct Sums {
  float upper[OCTETS][4] = {};
  float lower[OCTETS][4] = {};

  __device__ void add(const Inputs* octets, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < CHUNKS * OCTETS; ++i) {
      uint4 weights = tile.chunks[i / OCTETS];
      mma(upper[i % OCTETS], octets[i % OCTETS][i / OCTETS].at, weights.x, weights.z);
      mma(lower[i % OCTETS], octets[i % OCTETS][i / OCTETS].at, weights.y, weights.w);
    }
  }

  __device__ float2 of(int octet) const {
    return {upper[octet][0] + lower[octet][2], upper[octet][1] + lower[octet][3]};
  }
};

// The pair of results that this thread finishes in a band of tiles.
struct OwnResult {
  int token;
  int column;
  bool exists;

  template <class Rows>
  __device__ OwnResult(Rows rows, int band, int tokens) {
    int row = (band * BAND_TILES + warp() % BAND_TILES) * 8 + lane() % 4 * 2;
    token = warp() / BAND_TILES * 8 + lane() / 4;
    column = rows.first + row;
    exists = token < tokens && row < rows.count;
  }

  __device__ float2 bias_from(const float* bias) const {
    return bias && exists ? *reinterpret_cast<const float2*>(bias + column) : float2{};
  }
};

// Adds up the warps' sums for a band, in a fixed order. Whole warps call `finish` with each thread's pair.
template <int TILES, class Finish>
__device__ inline void finish_band(const Sums (&sums)[TILES], OwnResult own, float2 y, Finish finish, Consumer& self) {
  auto& of_warp = self.shared.sums[self.turn ^= 1];
#pragma unroll
  for (int i = 0; i < OCTETS * TILES; ++i) {
    of_warp[warp()][i / TILES][i % TILES][lane()] = sums[i % TILES].of(i / TILES);
  }
  sync_consumers();  // every warp's sums are there before they are added up
  if (__any_sync(ALL_LANES, own.exists)) {
#pragma unroll
    for (int other = 0; other < CONSUMERS; ++other) {
      float2 part = of_warp[other][warp() / BAND_TILES][warp() % BAND_TILES][lane()];
      y = {y.x + part.x, y.y + part.y};
    }
    finish(own, y);
  }
}

// The LayerNorm of the residual stream. Each warp finds the moments of its own columns, and those merge exactly.
__device__ inline void receive_normalized(Inputs (&inputs)[OCTETS], const BatchMailbox& stream, const float* gain,
                                          const float* bias, Consumer& self) {
  Pack<8, float> gains[CHUNKS];
  Pack<8, float> biases[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    gains[chunk] = load_pack<8>(gain + own_column(chunk));
    biases[chunk] = load_pack<8>(bias + own_column(chunk));
  }
  keep_loads_above();
  Pack<4, unsigned> words[OCTETS][2 * CHUNKS];
  self.receive(stream, words, [&](int octet, int p) {
    const unsigned* of_lane = stream.words + index_of_floats(self.token_of_lane(octet), own_column(0));
    return of_lane + (own_chunk(p / 2) - own_chunk(0)) * 256 + p % 2 * 128;
  });
  float x[OCTETS][8 * CHUNKS];  // they become the deviations from the warp's mean
  float means[OCTETS];
  auto columns_of = [](int warp) { return max(min(C - 32 * CHUNKS * warp, 32 * CHUNKS), 0); };

#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; ++i) {
      x[octet][i] = has_chunk(i / 8) ? __uint_as_float(words[octet][i / 4].at[i % 4]) : 0.0f;
      sums[i % 4] += x[octet][i];
    }
    int columns = CHUNKS_FIT ? 32 * CHUNKS : max(columns_of(warp()), 1);
    means[octet] = warp_sum<4>((sums[0] + sums[1]) + (sums[2] + sums[3])) * (1.0f / columns);
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; ++i) {
      x[octet][i] = has_chunk(i / 8) ? x[octet][i] - means[octet] : 0.0f;
      squares[i % 4] += x[octet][i] * x[octet][i];
    }
    float of_warp = warp_sum<4>((squares[0] + squares[1]) + (squares[2] + squares[3]));
    if (lane() % 4 == 0) {
      self.shared.moments[warp()][octet * 8 + lane() / 4] = {means[octet], of_warp};
    }
  }
  sync_consumers();  // every warp's moments are there before they are merged

#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    float2 moments[CONSUMERS];
    float mean = 0.0f;
#pragma unroll
    for (int other = 0; other < CONSUMERS; ++other) {
      moments[other] = self.shared.moments[other][octet * 8 + lane() / 4];
      mean += moments[other].x * (columns_of(other) * (1.0f / C));
    }
    float squares[2] = {};
#pragma unroll
    for (int other = 0; other < CONSUMERS; ++other) {
      float deviation = moments[other].x - mean;
      squares[other % 2] += moments[other].y + columns_of(other) * deviation * deviation;
    }
    float scale = rsqrtf((squares[0] + squares[1]) * (1.0f / C) + float(EPSILON));
    float shift = (means[octet] - mean) * scale;
    auto normalized = [&](int i) {
      return (x[octet][i] * scale + shift) * gains[i / 8].at[i % 8] + biases[i / 8].at[i % 8];
    };
#pragma unroll
    for (int i = 0; i < 8 * CHUNKS; i += 2) {
      inputs[octet][i / 8].at[i % 8 / 2] = has_chunk(i / 8) ? pack_halves(normalized(i), normalized(i + 1)) : 0;
    }
  }
}

// A product that reads the residual stream, through a LayerNorm: qkv, the MLP's first, and the head.
template <int N, int WEIGHT_BITS = BITS, class Finish>
__device__ inline void read_stream(const BatchMailbox& stream, const float* gain, const float* shift, const float* bias,
                                   Finish finish, Consumer& self) {
  constexpr int TILES = smaller(row_tiles<N>, BAND_TILES);
  constexpr int EARLY = smaller(TILES, larger(SPARE_REGISTERS / (4 * CHUNKS) - 4 - 2 * OCTETS, 0));
  Tile early[larger(EARLY, 1)];
  take_tiles<EARLY, WEIGHT_BITS>(early, self);
  float2 first_bias = OwnResult(OwnPairs<N>(), 0, self.tokens).bias_from(bias);
  Inputs inputs[OCTETS];
  receive_normalized(inputs, stream, gain, shift, self);

  auto do_band = [&](int band, float2 own_bias) {
    Sums sums[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (band == 0 && tile < EARLY) {
        sums[tile].add(inputs, early[tile]);
      } else if (band * TILES + tile < row_tiles<N>) {
        Tile late;
        take_tiles<1, WEIGHT_BITS>(&late, self);
        sums[tile].add(inputs, late);
      }
    }
    finish_band(sums, OwnResult(OwnPairs<N>(), band, self.tokens), own_bias, finish, self);
  };
  do_band(0, first_bias);
#pragma unroll 1
  for (int band = 1; band < ceil_div(row_tiles<N>, TILES); ++band) {
    do_band(band, OwnResult(OwnPairs<N>(), band, self.tokens).bias_from(bias));
  }
  self.expect_inputs_in(PAUSE);
}

// A product that is added to the residual stream: the attention's projection, and the MLP's second. It has one band,
// so a thread finishes the same pair of the stream every time, and keeps that pair, `x`, in registers.
template <int K>
__device__ inline void add_to_stream(BatchMailbox& stream, float2& x, const BatchMailbox& source, const float* bias,
                                     Consumer& self) {
  constexpr int TILES = row_tiles<C>;
  static_assert(TILES <= BAND_TILES, "the host should have refused so few blocks");
  constexpr int REGISTERS = 4 * CHUNKS * (TILES + OCTETS);  // for each C columns
  constexpr int AT_ONCE = smaller(K / C, 4 * REGISTERS <= SPARE_REGISTERS   ? 4
                                         : 2 * REGISTERS <= SPARE_REGISTERS ? 2
                                                                            : 1);
  OwnResult own(OwnPairs<C>(), 0, self.tokens);
  float2 own_bias = own.bias_from(bias);
  Sums sums[TILES];
#pragma unroll 1
  for (int first = 0; first < K; first += AT_ONCE * C) {
    Tile tiles[AT_ONCE * TILES];
    take_tiles<AT_ONCE * TILES>(tiles, self);
    Inputs inputs[AT_ONCE * OCTETS];
    self.receive(source, inputs, [&](int i, int chunk) {
      const unsigned* of_lane =
          source.words + index_of_halves<K>(self.token_of_lane(i % OCTETS), first + own_column(0));
      return of_lane + (i / OCTETS * (C / 32) + own_chunk(chunk) - own_chunk(0)) * 128;
    });
#pragma unroll
    for (int i = 0; i < AT_ONCE * TILES; ++i) {
      sums[i % TILES].add(inputs + i / TILES * OCTETS, tiles[i]);
    }
  }
  stream.next_phase();
  auto add = [&, index = index_of_floats(own.token, own.column)](OwnResult, float2 y) {
    x = {x.x + y.x, x.y + y.y};
    if (own.exists) {
      stream.send_floats(index, x);
    }
  };
  finish_band(sums, own, own_bias, add, self);
  self.expect_inputs_in(PAUSE);
}
