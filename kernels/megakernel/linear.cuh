// y = W x + bias, for this block's rows of W. The workers split the sum over K, so each waits only for its own inputs.
// While those are on their way, the weights move from the ring into registers. When they arrive, all that is left to
// do is a few mma instructions, one barrier, and the sender's sum over the workers.
#pragma once
#include "megakernel/crew.cuh"

// Of every line, a worker owns CHUNKS adjacent chunks of 32 columns. Its lanes fetch those inputs in packs of four.
constexpr int CHUNKS = parts_of(C, 32 * WORKERS);
constexpr int LINE_PACKS = parts_of(8 * CHUNKS, 32);

// The inputs that one lane fetches. The sender's lanes have none.
template <int K>
struct Inputs {
  static constexpr int PACKS = K / C * LINE_PACKS;
  Pack<4, float> values[PACKS];
  int columns[PACKS];  // of each pack's first value, or NOWHERE

  __device__ Inputs() {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      int pack = p % LINE_PACKS * 32 + lane();
      int column = 32 * CHUNKS * warp() + 4 * pack;
      columns[p] = pack < 8 * CHUNKS && column < C ? p / LINE_PACKS * C + column : NOWHERE;
    }
  }

  // Of 8 adjacent inputs, the pairs go to shared memory in the order 0, 2, 1, 3, as `Operands` wants them.
  __device__ void share_with_warp(half (&shared)[MOST_LINES][INPUT_LINE]) const {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      if (columns[p] != NOWHERE) {
        int line = p / LINE_PACKS;
        unsigned* pairs = reinterpret_cast<unsigned*>(&shared[line][columns[p] - line * C]) - lane() % 2;
        pairs[0] = pack_halves(values[p].at[0], values[p].at[1]);
        pairs[2] = pack_halves(values[p].at[2], values[p].at[3]);
      }
    }
    __syncwarp();  // the warp's inputs are all there before its lanes read them
  }
};

// The simplest source of inputs. The others are in layernorm.cuh and attention.cuh.
template <int K>
__device__ inline auto received(const Mailbox<K>& mailbox, Crew& crew) {
  return [&](Inputs<K>& inputs) {
    crew.wait_for_mail_time();
    mailbox.receive(inputs.values, inputs.columns, crew.patience);
  };
}

// Of each of its worker's chunks, a lane loads a part from `line`, or zeros past the line's end.
template <class Part>
__device__ inline void load_chunks(Part (&chunks)[CHUNKS], const half* line) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    int column = 32 * (CHUNKS * warp() + chunk) + lane() % 4 * 8;
    bool exists = 32 * CHUNKS * WORKERS == C || column < C;
    chunks[chunk] = exists ? *reinterpret_cast<const Part*>(line + column) : Part{};
  }
}

// A worker's part of a tile, in registers. Four adjacent lanes share a line. Neighbouring fours take theirs from
// different halves of the slot, which lie in different banks.
struct Tile {
  uint4 chunks[CHUNKS];

  __device__ static int line() {
    return lane() / 4 % 2 * 4 + lane() / 8;
  }

  __device__ void read(const half* slot) {
    load_chunks(chunks, slot + line() / 4 * SLOT_HALF + line() % 4 * C);
  }
};

// The inputs, as mma's second operand. mma multiplies 16 rows of 16 weights by 8 columns of inputs.
// A chunk is 8 lines of 32 weights, so a lane's pairs 1 and 3 pose as a row 8 further down, with a column of their own.
// That leaves room for four lines of inputs at once, which is just what the MLP's second matrix needs.
template <int LINES>
struct Operands {
  uint2 chunks[CHUNKS];

  __device__ Operands(const half (&shared)[MOST_LINES][INPUT_LINE]) {
    load_chunks(chunks, &shared[lane() / 8 % LINES][lane() / 4 % 2 * 4]);
  }

  // Lane 4 i + j gets its line of weights times line j of the inputs, and keeps the sum if those belong together.
  __device__ void multiply(float* sums, const Tile& tile) const {
    float sum = -0.0f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 weights = tile.chunks[chunk];
      float results[4] = {};
      mma(results, {weights.x, weights.y, weights.z, weights.w}, chunks[chunk].x, chunks[chunk].y);
      sum += results[0] + results[3];
    }
    if (lane() % 4 == Tile::line() % LINES) {
      sums[Tile::line()] = sum;
    }
  }
};

// The workers' side, once the inputs are there. The first EARLY tiles are in registers, and the rest still to come.
template <int LINES, int TILES, int EARLY>
__device__ inline void multiply_tiles(const Tile* early, Crew& crew) {
  Operands<LINES> inputs(crew.shared.inputs);
  float* sums = crew.next_board().sums[warp()];
#pragma unroll
  for (int tile = 0; tile < EARLY; ++tile) {
    inputs.multiply(sums + 8 * tile, early[tile]);
  }
#pragma unroll 1
  for (int tile = EARLY; tile < TILES; ++tile) {
    if (tile > 0 && tile % BAND_TILES == 0) {
      sync_crew();  // the band's sums are all there before the sender adds them up
      sums = crew.next_board().sums[warp()];
    }
    Tile late;
    crew.ring.take<1>([&](int, const half* slot) { late.read(slot); }, crew.patience);
    inputs.multiply(sums + 8 * (tile % BAND_TILES), late);
  }
  sync_crew();  // and so are the last band's
}

// The sender's side. A lane finishes one row of each band.
template <int LINES, int TILES, class Bias, class Finish>
__device__ inline void finish_rows(int count, float first_bias, Bias bias_of, Finish finish, Crew& crew) {
  constexpr int BAND_ROWS = 8 * BAND_TILES / LINES;
#pragma unroll 1
  for (int band = 0; band < parts_of(TILES, BAND_TILES); ++band) {
    int row = band * BAND_ROWS + lane();
    float sum = band == 0 ? first_bias : bias_of(row);
    auto& sums = crew.next_board().sums;
    sync_crew();  // every worker's sums are there before they are added up
    if (lane() < BAND_ROWS && row < count) {
#pragma unroll
      for (int worker = 0; worker < WORKERS; ++worker) {
        float of_worker = -0.0f;
        for (float part : load_pack<LINES>(&sums[worker][LINES * lane()]).at) {
          of_worker += part;
        }
        sum += of_worker;
      }
      finish(row, sum);
    }
  }
}

// `fetch` fills a lane's Inputs. `finish` is given each row's number, its number within the block, and its result.
template <int N, int K, class Fetch, class Finish>
__device__ inline void product(const float* bias, Fetch fetch, Finish finish, Crew& crew) {
  constexpr int TILES = tiles_of<N, K>;
  constexpr int EARLY = smaller(smaller(TILES, BAND_TILES), smaller(EARLY_CHUNKS / CHUNKS, SLOTS));
  Share<N> share;
  auto bias_of = [&](int row) { return bias && row < share.count ? bias[share.first + row] : 0.0f; };

  Tile early[larger(EARLY, 1)];
  float first_bias = 0.0f;
  if (crew.is_sender) {
    first_bias = bias_of(lane());
  } else if constexpr (EARLY > 0) {
    crew.ring.take<EARLY>([&](int tile, const half* slot) { early[tile].read(slot); }, crew.patience);
  }
  crew.stopwatch.note(WEIGHTS_HERE);

  Inputs<K> inputs;
  fetch(inputs);
  crew.stopwatch.note(INPUTS_HERE);

  if (crew.is_sender) {
    auto finish_row = [&](int row, float y) { finish(share.first + row, row, y); };
    finish_rows<K / C, TILES>(share.count, first_bias, bias_of, finish_row, crew);
  } else {
    inputs.share_with_warp(crew.shared.inputs);
    multiply_tiles<K / C, TILES, EARLY>(early, crew);
  }
  crew.expect_mail_in(PAUSE);
  crew.stopwatch.note(OUTPUTS_SENT);
}

template <int N, int K, class Fetch, class Finish>
__device__ inline void linear(const Linear<N, K>& weights, Fetch fetch, Finish finish, Crew& crew) {
  product<N, K>(weights.bias, fetch, finish, crew);
}
