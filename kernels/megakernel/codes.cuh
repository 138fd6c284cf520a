// Products with quantized tiles that stay codes. Where a block has many tiles of a matrix, they would not fit its
// registers as halves, and converting them once the inputs are there would take too long. A chunk is one group, so its
// sum is
//   scale * (codes . inputs) + offset * (the sum of the inputs).
// The tensor cores multiply the bare codes, and the factors are applied once to a chunk, not once to a weight.
#pragma once
#include "common/quantized.cuh"
#include "megakernel/tile.cuh"

// A half whose only bits are a code is subnormal: the code times 2^-24. So converting needs no arithmetic at all.
constexpr float CODE_UNIT = 1.0f / (1 << 24);

// A lane's eight codes times a chunk of inputs, in CODE_UNITs. The other three lanes of its segment add theirs.
__device__ inline float dot(uint2 codes, uint2 inputs) {
  auto pair = [](unsigned word, int picks) { return __byte_perm(word, 0, picks); };
  float results[4] = {};
  mma(results, {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140), pair(codes.y, 0x4342)}, inputs.x,
      inputs.y);
  return results[0] + results[3];
}

// The pairs 1 and 3 are masked where they lie, so they count 16 times too much. They have a result of their own.
__device__ inline float dot(unsigned codes, uint2 inputs) {
  constexpr unsigned LOW = 0x000f000f, HIGH = 0x00f000f0;
  float results[4] = {};
  mma(results, {codes & LOW, codes & HIGH, codes >> 8 & LOW, codes >> 8 & HIGH}, inputs.x, inputs.y);
  return results[0] + results[3] * (1.0f / 16);
}

// A warp whose chunks would reach past the row's end starts earlier, with inputs of zero for the chunks that are not
// its own. So no load of a weight needs a condition.
__device__ inline int first_chunk() {
  return min(CHUNKS * warp(), C / 32 - CHUNKS);
}

// As `Tile`, in a half or three quarters of the registers.
template <int WEIGHT_BITS>
struct CodeTile {
  using Row = QuantizedRow<WEIGHT_BITS, C>;
  typename Row::Eight codes[CHUNKS];
  unsigned factors[CHUNKS];  // as words, since the compiler would give each half a register of its own

  __device__ void read(const half* slot) {
    auto& strip = reinterpret_cast<const Row*>(Tile<WEIGHT_BITS>::segment_in(slot))->strips[0];
    auto* of_lane = reinterpret_cast<const typename Row::Eight*>(strip.words) + 4 * first_chunk() + lane() % 4;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      codes[chunk] = of_lane[4 * chunk];
      auto* of_group = strip.factors + first_chunk() + chunk;
      factors[chunk] = WEIGHT_BITS == 8 ? *reinterpret_cast<const unsigned short*>(of_group)
                                        : *reinterpret_cast<const unsigned*>(of_group);
    }
  }
};

// As `Operands`, with the sum of each chunk of inputs.
template <int SEGMENTS>
struct CodeOperands {
  uint2 chunks[CHUNKS];
  float totals[CHUNKS];

  __device__ CodeOperands(const half (&shared)[MAX_SEGMENTS][INPUT_STRIDE]) {
    const half* of_lane = &shared[lane() / 8 % SEGMENTS][32 * first_chunk() + lane() % 4 * 8 + lane() / 4 % 2 * 4];
    unsigned ones = pack_halves(1.0f, 1.0f);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      bool is_own = first_chunk() + chunk >= CHUNKS * warp();
      chunks[chunk] = is_own ? *reinterpret_cast<const uint2*>(of_lane + 32 * chunk) : uint2{};
      float results[4] = {};
      mma(results, {ones, ones, ones, ones}, chunks[chunk].x, chunks[chunk].y);
      totals[chunk] = results[0] + results[3];
    }
  }

  template <int WEIGHT_BITS>
  __device__ float times(const CodeTile<WEIGHT_BITS>& tile) const {
    float scaled = -0.0f;
    float offsets = -0.0f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      auto [scale, offset] = __half22float2(reinterpret_cast<const half2&>(tile.factors[chunk]));
      float product = dot(tile.codes[chunk], chunks[chunk]);
      if constexpr (WEIGHT_BITS == 8) {
        product -= Format<8>::ZERO * CODE_UNIT * totals[chunk];
      } else {
        offsets += offset * totals[chunk];
      }
      scaled += scale * product;
    }
    return scaled / CODE_UNIT + offsets;
  }
};

// As `HalfTiles`. It works a band at a time, so that the tiles' loads and products overlap.
template <int SEGMENTS, int TILES, int WEIGHT_BITS>
struct CodeTiles {
  using Codes = CodeTile<WEIGHT_BITS>;
  static constexpr int EARLY = smaller(TILES, smaller(4 * EARLY_WORDS / sizeof(Codes), 2 * BAND_TILES));
  Codes early[larger(EARLY, 1)];

  __device__ void take_early(WarpState& state) {
    take<0, EARLY>([&](int tile, const half* slot) { early[tile].read(slot); }, state);
  }

  __device__ void multiply(WarpState& state) const {
    constexpr int EARLY_BANDS = larger(ceil_div(EARLY, BAND_TILES), 1);
    CodeOperands<SEGMENTS> inputs(state.shared.inputs);
    multiply_band<smaller(TILES, BAND_TILES), EARLY>(inputs, early, state);
    if constexpr (EARLY_BANDS == 2) {
      multiply_band<smaller(TILES - BAND_TILES, BAND_TILES), EARLY - BAND_TILES>(inputs, early + BAND_TILES, state);
    }
#pragma unroll 1
    for (int band = EARLY_BANDS; band < TILES / BAND_TILES; ++band) {
      multiply_band<BAND_TILES, 0>(inputs, nullptr, state);
    }
    if constexpr (TILES > EARLY_BANDS * BAND_TILES && TILES % BAND_TILES > 0) {
      multiply_band<TILES % BAND_TILES, 0>(inputs, nullptr, state);
    }
  }

  // Takes the tiles from FIRST up to END, as many at once as the ring allows.
  template <int FIRST, int END, class Read>
  __device__ static void take(Read read, WarpState& state) {
    constexpr int NOW = smaller(END - FIRST, SLOTS);
    if constexpr (NOW > 0) {
      state.ring.take<NOW>([&](int i, const half* slot) { read(FIRST + i, slot); }, state.spin);
      take<FIRST + NOW, END>(read, state);
    }
  }

  // Of the band's COUNT tiles, the first HELD are in registers already.
  template <int COUNT, int HELD>
  __device__ static void multiply_band(const CodeOperands<SEGMENTS>& inputs, const Codes* held, WarpState& state) {
    float results[COUNT];
#pragma unroll
    for (int tile = 0; tile < smaller(HELD, COUNT); ++tile) {
      results[tile] = inputs.times(held[tile]);
    }
    auto multiply_late = [&](int tile, const half* slot) {
      Codes late;
      late.read(slot);
      results[tile] = inputs.times(late);
    };
    take<HELD, COUNT>(multiply_late, state);
    float* sums = state.next_scratch().sums[warp()];
#pragma unroll
    for (int tile = 0; tile < COUNT; ++tile) {
      Tile<WEIGHT_BITS>::template keep<SEGMENTS>(sums + 8 * tile, results[tile]);
    }
    sync_with_epilogue();  // the band's sums are all there before the epilogue warp adds them up
  }
};
