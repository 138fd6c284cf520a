// A block stays resident and takes job after job. A job is 64 queries of one head for each of its CONSUMERS warpgroups.
// New since flash.cu: one producer thread has the copy engine fill a ring of keys and values. Both products are wgmmas,
// which run on while the warps do something else: the softmax of one tile hides behind the values of the tile before.
#include "attention/lazy_softmax.cuh"
#include "attention/wgmma_from_registers.cuh"
#include "common/mask.cuh"
#include "common/overlap.cuh"
#include "common/tma.cuh"

constexpr int D = 64;
constexpr int QUERIES = 64 * CONSUMERS;
constexpr float SCALE = 1.4426950409f / 8;  // log2(e) / sqrt(D), as the hardware's exponential is exp2
static_assert(STAGES >= 3, "a consumer holds two stages while it waits for a third");

// Counts the uses of a ring of SLOTS slots. Each lap is one phase of a slot's barriers.
template <int SLOTS>
struct Turn {
  int slot = 0;
  int parity = 0;

  __device__ Turn next() const {
    return slot + 1 < SLOTS ? Turn{slot + 1, parity} : Turn{0, parity ^ 1};
  }
};

// The producer fills the slots in turn, and every consumer warp uses each.
template <int SLOTS>
struct Ring {
  MBarrier full[SLOTS];
  MBarrier empty[SLOTS];

  __device__ void init() {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].init(1);
      empty[slot].init(4 * CONSUMERS);
    }
  }

  // Waits until the consumers have left the slot's last contents. Gives the barrier that the copies report to.
  __device__ MBarrier& claim(Turn<SLOTS> turn, int bytes) {
    empty[turn.slot].wait(turn.parity ^ 1);
    full[turn.slot].arrive_and_expect(bytes);
    return full[turn.slot];
  }

  __device__ void wait(Turn<SLOTS> turn) {
    full[turn.slot].wait(turn.parity);
  }

  __device__ void release(Turn<SLOTS> turn) {
    if (threadIdx.x % 32 == 0) {
      empty[turn.slot].arrive();
    }
  }
};

struct Shared {
  half q[2][CONSUMERS][64 * D];  // this job's and the next one's. A finished job's output leaves through its queries
  half k[STAGES][KEYS * D];
  half v[STAGES][KEYS * D];
  Ring<2> q_ring;
  Ring<STAGES> kv_ring;
};

struct Sizes {
  int B, T, H, window, sinks;
};

// Late queries have the most keys, so jobs are cut from the end of the sequence, and dealt longest first. Every other
// round is dealt backward, to even out the totals. A sequence's last job may start before its first token.
struct Job {
  int b, h, first_query;

  __device__ Job(int round, Sizes sizes) {
    unsigned number = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    h = number % sizes.H;
    b = number / sizes.H % sizes.B;
    first_query = (sizes.T + 63) / 64 * 64 - (number / sizes.H / sizes.B + 1) * QUERIES;
  }

  __device__ bool exists() const {
    return first_query + QUERIES > 0;
  }

  __device__ VisibleKeys key_tiles(Sizes sizes) const {
    return visible_tiles(first_query, first_query + QUERIES - 1, sizes.window, sizes.sinks, KEYS);
  }
};

__device__ inline void produce(Shared& shared, const TensorMap& qkv, Sizes sizes) {
  int C = sizes.H * D;
  Turn<2> q_turn;
  Turn<STAGES> turn;
  for (int round = 0; Job(round, sizes).exists(); ++round, q_turn = q_turn.next()) {
    Job job(round, sizes);
    auto load = [&](half* tile, int tokens, int first_token, int column, MBarrier& landed) {
      for (int done = 0; done < tokens; done += 64) {
        start_tile_load(tile + done * D, qkv, landed, job.b, first_token + done, column + job.h * D);
      }
    };
    load(shared.q[q_turn.slot][0], QUERIES, job.first_query, 0, shared.q_ring.claim(q_turn, sizeof(shared.q[0])));
    VisibleKeys tiles = job.key_tiles(sizes);
#pragma unroll 1
    for (int step = 0; step < tiles.count; ++step, turn = turn.next()) {
      MBarrier& landed = shared.kv_ring.claim(turn, sizeof(shared.k[0]) + sizeof(shared.v[0]));
      load(shared.k[turn.slot], KEYS, tiles[step] * KEYS, C, landed);
      load(shared.v[turn.slot], KEYS, tiles[step] * KEYS, 2 * C, landed);
    }
  }
}

// One consumer's 64 queries.
struct Rows {
  float scores[KEYS / 8][4];
  unsigned weights[KEYS / 16][4];  // as halves
  float out[D / 8][4] = {};        // the weighted sum of the values, not yet divided by the sum
  LazySoftmax softmax;

  // scores = q k^T
  __device__ void start_scores(const half* q, const half* k) {
#pragma unroll
    for (int d = 0; d < D; d += 16) {
      start_wgmma(scores, describe(q) + d / 8, describe(k) + d / 8, d > 0);
    }
    close_wgmma_group();
  }

  // out += weights v
  __device__ void start_values(const half* v) {
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n) {
      start_wgmma_from_registers(out, weights[n], describe(v) + 16 * n * D / 8);
    }
    close_wgmma_group();
  }

  __device__ void weigh(int first_query, int first_key, Sizes sizes) {
    pin(scores);
    hide_keys(scores, first_query, first_key, sizes.window, sizes.sinks);
    softmax.weigh(scores, SCALE);
    pin(scores);
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int n = 0; n < KEYS / 8; ++n) {
      weights[n / 2][n % 2 * 2] = pack_halves(scores[n][0], scores[n][1]);
      weights[n / 2][n % 2 * 2 + 1] = pack_halves(scores[n][2], scores[n][3]);
    }
    pin(weights);
  }

  // Each warp writes its 16 rows over its own queries, and has the copy engine take them from there.
  __device__ void store(const TensorMap& y, half* q, int b, int first_query, int column) {
    int lane = threadIdx.x % 32;
    int first_row = threadIdx.x / 32 % 4 * 16;
    float scale[2] = {__fdividef(1, warp_sum<4>(softmax.sum[0])), __fdividef(1, warp_sum<4>(softmax.sum[1]))};
#pragma unroll
    for (int d = 0; d < D / 16; ++d) {
      unsigned matrices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &out[2 * d + i / 2][i % 2 * 2];
        matrices[i] = pack_halves(pair[0] * scale[i % 2], pair[1] * scale[i % 2]);
      }
      store_matrices(q + swizzled<D>(first_row + lane % 16, 16 * d + lane / 16 * 8), matrices);
    }
    publish_shared_writes();
    __syncwarp();  // the rows are whole before the copy engine reads them
    if (lane == 0) {
      start_tile_store(y, q + first_row * D, b, first_query + first_row, column);
      close_store_group();
      wait_for_stores<0>();
    }
    __syncwarp();
  }
};

// Streams the first `steps` tiles past 64 queries.
__device__ inline void attend(Rows& rows, Shared& shared, Turn<STAGES>& turn, const half* q, int first_query,
                              VisibleKeys tiles, int steps, Sizes sizes) {
  pin(rows.out);
  shared.kv_ring.wait(turn);
  open_wgmma_group();
  rows.start_scores(q, shared.k[turn.slot]);
  wait_for_wgmmas<0>();
  rows.weigh(first_query, tiles[0] * KEYS, sizes);
  rows.pack_weights();
  if (steps > 1) {
    shared.kv_ring.wait(turn.next());
  }
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    Turn<STAGES> before = turn;
    turn = turn.next();
    open_wgmma_group();
    rows.start_scores(q, shared.k[turn.slot]);
    rows.start_values(shared.v[before.slot]);
    wait_for_wgmmas<OVERLAP>();  // the scores are there. With OVERLAP, the values are still being mixed
    rows.weigh(first_query, tiles[step] * KEYS, sizes);
    if (step + 1 < steps) {
      shared.kv_ring.wait(turn.next());  // here, it also keeps the compiler from moving the wait below any higher
    }
    wait_for_wgmmas<0>();  // `out` is whole before it is corrected, and the weights are free to overwrite
    pin(rows.out);
    shared.kv_ring.release(before);
    rows.softmax.correct(rows.out);
    pin(rows.out);
    rows.pack_weights();
  }
  open_wgmma_group();
  rows.start_values(shared.v[turn.slot]);
  wait_for_wgmmas<0>();
  pin(rows.out);
  shared.kv_ring.release(turn);
  turn = turn.next();
}

__device__ inline void consume(Shared& shared, const TensorMap& y, int consumer, Sizes sizes) {
  Turn<2> q_turn;
  Turn<STAGES> turn;
  for (int round = 0; Job(round, sizes).exists(); ++round, q_turn = q_turn.next()) {
    Job job(round, sizes);
    int part = round % 2 == 0 ? consumer : CONSUMERS - 1 - consumer;  // take turns at the latest, longest queries
    int first_query = job.first_query + 64 * part;
    half* q = shared.q[q_turn.slot][part];
    // The job's last tiles may lie wholly past this consumer's diagonal. It only lets them go by.
    VisibleKeys tiles = job.key_tiles(sizes);
    int steps = first_query < 0 ? 0 : tiles.count - (tiles[tiles.count - 1] - first_query / KEYS);
    shared.q_ring.wait(q_turn);
    if (steps > 0) {
      Rows rows;
      attend(rows, shared, turn, q, first_query, tiles, steps, sizes);
      rows.store(y, q, job.b, first_query, job.h * D);
    }
    shared.q_ring.release(q_turn);
#pragma unroll 1
    for (int step = steps; step < tiles.count; ++step, turn = turn.next()) {
      shared.kv_ring.wait(turn);
      shared.kv_ring.release(turn);
    }
  }
}

// Both maps see their array as (sequence, token, column), so a tile never runs on into the next sequence.
extern "C" __global__ void __launch_bounds__(WARPGROUP*(CONSUMERS + 1), 1)
    attention(const __grid_constant__ TensorMap y, const __grid_constant__ TensorMap qkv, int B, int T, int H,
              int window, int sinks) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Sizes sizes{B, T, H, window, sinks};
  int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // so the compiler knows that a warp's lanes agree
  if (threadIdx.x == 0) {
    shared.q_ring.init();
    shared.kv_ring.init();
  } else if (threadIdx.x == 32) {
    qkv.prefetch();
    y.prefetch();
  }
  __syncthreads();  // the barriers are ready before anyone uses them
  let_next_kernel_start();

  if (group == CONSUMERS) {
    if constexpr (CONSUMERS > 2) {
      shrink_registers_to<32>();
    }
    if (threadIdx.x % WARPGROUP == 0) {
      wait_for_previous_kernel();  // the consumers wait for this thread, so for that kernel too
      produce(shared, qkv, sizes);
    }
  } else {
    if constexpr (CONSUMERS > 2) {
      grow_registers_to<CONSUMERS == 3 ? 160 : 112>();
    }
    consume(shared, y, group, sizes);
  }
}
