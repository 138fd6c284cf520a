// Products with quantized tiles that are not converted first. A tile that is taken while the inputs are on their way
// has time to become halves, but for a later one every instruction counts. A chunk is one group, so its sum is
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

// As `Operands`, with the sum of each chunk of inputs.
template <int SEGMENTS, int WEIGHT_BITS>
struct CodeOperands {
  using Row = QuantizedRow<WEIGHT_BITS, C>;
  uint2 chunks[CHUNKS];
  float totals[CHUNKS];

  // A warp whose chunks would reach past the row's end starts earlier, with inputs of zero for the chunks that are not
  // its own. So no load of a weight needs a condition.
  int first = min(CHUNKS * warp(), C / 32 - CHUNKS);

  __device__ CodeOperands(const half (&shared)[MAX_SEGMENTS][INPUT_STRIDE]) {
    const half* of_lane = &shared[lane() / 8 % SEGMENTS][32 * first + lane() % 4 * 8 + lane() / 4 % 2 * 4];
    unsigned ones = pack_halves(1.0f, 1.0f);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      bool is_own = first + chunk >= CHUNKS * warp();
      chunks[chunk] = is_own ? *reinterpret_cast<const uint2*>(of_lane + 32 * chunk) : uint2{};
      float results[4] = {};
      mma(results, {ones, ones, ones, ones}, chunks[chunk].x, chunks[chunk].y);
      totals[chunk] = results[0] + results[3];
    }
  }

  __device__ float times(const half* slot) const {
    auto& strip = reinterpret_cast<const Row*>(Tile<WEIGHT_BITS>::segment_in(slot))->strips[0];
    auto* codes = reinterpret_cast<const typename Row::Eight*>(strip.words) + 4 * first + lane() % 4;
    float scaled = -0.0f;
    float offsets = -0.0f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      auto factors = strip.factors[first + chunk];
      float product = dot(codes[4 * chunk], chunks[chunk]);
      if constexpr (WEIGHT_BITS == 8) {
        product -= Format<8>::ZERO * CODE_UNIT * totals[chunk];
      } else {
        offsets += float(factors.offset()) * totals[chunk];
      }
      scaled += float(factors.scale) * product;
    }
    return scaled / CODE_UNIT + offsets;
  }

  // Multiplies the ring's next COUNT tiles. They are taken together, so that their waits and their loads overlap.
  template <int COUNT>
  __device__ void multiply(float* sums, WarpState& state) const {
    constexpr int NOW = smaller(COUNT, smaller(TOGETHER, SLOTS));
    if constexpr (COUNT > 0) {
      float results[NOW];
      state.ring.take<NOW>([&](int tile, const half* slot) { results[tile] = times(slot); }, state.spin);
#pragma unroll
      for (int tile = 0; tile < NOW; ++tile) {
        Tile<WEIGHT_BITS>::template keep<SEGMENTS>(sums + 8 * tile, results[tile]);
      }
      multiply<COUNT - NOW>(sums + 8 * NOW, state);
    }
  }
};

// The tiles from EARLY on, a band at a time. `sums` are the first band's.
template <int SEGMENTS, int TILES, int EARLY, int WEIGHT_BITS>
__device__ inline void multiply_codes(float* sums, WarpState& state) {
  auto next_band = [&] {
    sync_with_epilogue();  // the band's sums are all there before the epilogue warp adds them up
    return state.next_scratch().sums[warp()];
  };
  CodeOperands<SEGMENTS, WEIGHT_BITS> inputs(state.shared.inputs);
  inputs.template multiply<smaller(TILES, BAND_TILES) - EARLY>(sums + 8 * EARLY, state);
#pragma unroll 1
  for (int band = 1; band < TILES / BAND_TILES; ++band) {
    inputs.template multiply<BAND_TILES>(next_band(), state);
  }
  if constexpr (TILES > BAND_TILES && TILES % BAND_TILES > 0) {
    inputs.template multiply<TILES % BAND_TILES>(next_band(), state);
  }
}
