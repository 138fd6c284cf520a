// A consumer warp's part of a tile of weights, times its inputs, on the tensor cores.
#pragma once
#include "megakernel/state.cuh"

// A consumer owns CHUNKS adjacent chunks of 32 columns in every segment.
constexpr int CHUNKS = ceil_div(C, 32 * CONSUMERS);

// A lane loads its part of each of its warp's chunks from `segment`, or zeros past the segment's end.
template <int WEIGHT_BITS = 16, class Part>
__device__ inline void load_chunks(Part (&chunks)[CHUNKS], const half* segment) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    int column = 32 * (CHUNKS * warp() + chunk) + lane() % 4 * 8;
    bool exists = 32 * CHUNKS * CONSUMERS == C || column < C;
    if constexpr (WEIGHT_BITS == 16) {
      chunks[chunk] = exists ? *reinterpret_cast<const Part*>(segment + column) : Part{};
    } else {
      chunks[chunk] = load_eight<WEIGHT_BITS>(segment, CHUNKS * warp() + chunk, exists);
    }
  }
}

// A consumer's part of a tile, in registers. Four adjacent lanes share a segment. Neighbouring groups of four read
// different halves of the slot, which lie in different banks.
template <int WEIGHT_BITS>
struct Tile {
  uint4 chunks[CHUNKS];

  // 8-bit codes are read by half a warp at a time. It takes every second segment, as neighbours overlap in the banks.
  __device__ static int segment() {
    return lane() / 4 % 2 * 4 + (WEIGHT_BITS == 8 ? lane() / 8 % 2 * 2 + lane() / 16 : lane() / 8);
  }

  __device__ static const half* segment_in(const half* slot) {
    return slot + segment() / 4 * SLOT_HALF + segment() % 4 * SEGMENT(WEIGHT_BITS);
  }

  __device__ void read(const half* slot) {
    load_chunks<WEIGHT_BITS>(chunks, segment_in(slot));
  }

  // Lane 4 i + j has its segment of weights times segment j of the inputs, and keeps the sum if those belong together.
  template <int SEGMENTS>
  __device__ static void keep(float* sums, float sum) {
    if (lane() % 4 == segment() % SEGMENTS) {
      sums[segment()] = sum;
    }
  }
};

// The inputs, as mma's second operand. mma multiplies 16 rows of 16 weights by 8 columns of inputs.
// A chunk is 8 segments of 32 weights, so a lane's pairs 1 and 3 are treated as a row 8 further down, with a column of
// their own. That leaves room for four segments of inputs at once, which is what the MLP's second matrix needs.
template <int SEGMENTS>
struct Operands {
  uint2 chunks[CHUNKS];

  __device__ Operands(const half (&shared)[MAX_SEGMENTS][INPUT_STRIDE]) {
    load_chunks(chunks, &shared[lane() / 8 % SEGMENTS][lane() / 4 % 2 * 4]);
  }

  template <class Tile>
  __device__ void multiply(float* sums, const Tile& tile) const {
    float sum = -0.0f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 weights = tile.chunks[chunk];
      float results[4] = {};
      mma(results, {weights.x, weights.y, weights.z, weights.w}, chunks[chunk].x, chunks[chunk].y);
      sum += results[0] + results[3];
    }
    Tile::template keep<SEGMENTS>(sums, sum);
  }
};

// A consumer's part of a product. It takes the first EARLY tiles while the inputs are on their way.
template <int SEGMENTS, int TILES, int WEIGHT_BITS>
struct HalfTiles {
  static constexpr int EARLY = smaller(smaller(TILES, BAND_TILES), smaller(EARLY_CHUNKS / CHUNKS, SLOTS));
  Tile<WEIGHT_BITS> early[larger(EARLY, 1)];

  __device__ void take_early(WarpState& state) {
    if constexpr (EARLY > 0) {
      state.ring.take<EARLY>([&](int tile, const half* slot) { early[tile].read(slot); }, state.spin);
    }
  }

  __device__ void multiply(WarpState& state) const {
    Operands<SEGMENTS> inputs(state.shared.inputs);
    float* sums = state.next_scratch().sums[warp()];
#pragma unroll
    for (int tile = 0; tile < EARLY; ++tile) {
      inputs.multiply(sums + 8 * tile, early[tile]);
    }
#pragma unroll 1
    for (int tile = EARLY; tile < TILES; ++tile) {
      if (tile > 0 && tile % BAND_TILES == 0) {
        sync_with_epilogue();  // the band's sums are all there before the epilogue warp adds them up
        sums = state.next_scratch().sums[warp()];
      }
      Tile<WEIGHT_BITS> late;
      state.ring.take<1>([&](int, const half* slot) { late.read(slot); }, state.spin);
      inputs.multiply(sums + 8 * (tile % BAND_TILES), late);
    }
    sync_with_epilogue();  // the last band's sums are all there before they are added up
  }
};
