// A block stays resident and takes job after job. A job is 64 queries of one head, and tiles of 64 keys stream past.
// New since flash.cu: a producer warp has the TMA fill a ring of stages, and a warpgroup does both products
// with wgmma. The tensor cores mix one tile's values while the warps take the next tile's softmax, and the other
// blocks of the multiprocessor, BLOCKS in all, fill the gaps that remain.
#include "attention/lazy_softmax.cuh"
#include "attention/ring.cuh"
#include "attention/wgmma_from_registers.cuh"
#include "common/mask.cuh"
#include "common/overlap.cuh"
#include "common/tma.cuh"

constexpr int D = 64;
constexpr int TILE = 64;                    // queries, or keys
constexpr float SCALE = 1.4426950409f / 8;  // log2(e) / sqrt(D), as the hardware's exponential is exp2

using Tile = half[TILE * D];

// A stage holds what one step needs: a tile of keys, and the values of the tile before it.
struct Shared {
  Tile q[2];  // this job's and the next one's
  Tile k[STAGES];
  Tile v[STAGES];
  Tile y;
  Ring<2> queries;
  Ring<STAGES> stages;
};

struct Sizes {
  int B, T, window, sinks;
};

// blockIdx.x is the head, and the blocks along y share its jobs. Late queries have the most keys, so they are dealt
// first, and every other round is dealt backward to even out the totals. A batch whose keys and values would overflow
// L2 is split along z.
struct Job {
  int b, first_query;

  __device__ Job(int round, Sizes sizes) {
    unsigned sequences = (sizes.B - blockIdx.z + gridDim.z - 1) / gridDim.z;
    unsigned number = round * gridDim.y + (round % 2 == 0 ? blockIdx.y : gridDim.y - 1 - blockIdx.y);
    b = number % sequences * gridDim.z + blockIdx.z;
    first_query = ((sizes.T - 1) / TILE - int(number / sequences)) * TILE;
  }

  __device__ bool exists() const {
    return first_query >= 0;
  }

  __device__ VisibleKeys key_tiles(Sizes sizes) const {
    return visible_tiles(first_query, first_query + TILE - 1, sizes.window, sizes.sinks, TILE);
  }
};

__device__ inline void produce(Shared& shared, const TensorMap& qkv, Sizes sizes) {
  int C = gridDim.x * D;
  int column = blockIdx.x * D;
  Turn<2> q_turn;
  Turn<STAGES> turn;
  Job job(0, sizes);
  wait_for_previous_kernel();  // the consumers wait for this thread's loads, and so for that kernel too
  for (int round = 0; job.exists(); job = Job(++round, sizes), q_turn.advance()) {
    MBarrier& q_landed = shared.queries.claim(q_turn, sizeof(Tile));
    start_tile_load(shared.q[q_turn.slot], qkv, q_landed, job.b, job.first_query, column);
    VisibleKeys tiles = job.key_tiles(sizes);
#pragma unroll 1
    for (int step = 0; step <= tiles.count; ++step, turn.advance()) {
      bool has_keys = step < tiles.count;
      bool has_values = step > 0;
      MBarrier& landed = shared.stages.claim(turn, (has_keys + has_values) * sizeof(Tile));
      if (has_keys) {
        start_tile_load(shared.k[turn.slot], qkv, landed, job.b, tiles[step] * TILE, C + column);
      }
      if (has_values) {
        start_tile_load(shared.v[turn.slot], qkv, landed, job.b, tiles[step - 1] * TILE, 2 * C + column);
      }
    }
  }
}

// A job's 64 rows, in the warpgroup's registers.
struct Rows {
  float scores[TILE / 8][4];
  unsigned weights[TILE / 16][4];  // as halves
  float out[D / 8][4] = {};        // the weighted sum of the values, not yet divided by the sum
  LazySoftmax softmax;

  // scores = q k^T. A descriptor grows by one for every 8 halves.
  __device__ void start_scores(const Tile& q, const Tile& k) {
#pragma unroll
    for (int d = 0; d < D; d += 16) {
      start_wgmma(scores, describe(q) + d / 8, describe(k) + d / 8, d > 0);
    }
    close_wgmma_group();
  }

  // out += weights v
  __device__ void start_values(const Tile& v) {
#pragma unroll
    for (int key = 0; key < TILE; key += 16) {
      start_wgmma_from_registers(out, weights[key / 16], describe(v) + key * D / 8);
    }
    close_wgmma_group();
  }

  __device__ void weigh(int first_query, int first_key, Sizes sizes) {
    pin(scores);
    hide_keys(scores, first_query, first_key, sizes.window, sizes.sinks);
    softmax.weigh(scores, SCALE);
    pin(scores);
  }

  __device__ void correct() {
    pin(out);
    softmax.correct(out);
    pin(out);
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int n = 0; n < TILE / 8; ++n) {
      weights[n / 2][n % 2 * 2] = pack_halves(scores[n][0], scores[n][1]);
      weights[n / 2][n % 2 * 2 + 1] = pack_halves(scores[n][2], scores[n][3]);
    }
    pin(weights);
  }

  // Each warp writes its 16 rows to shared memory, and the TMA takes them from there. It stops at row T.
  __device__ void store(const TensorMap& y, Tile& tile, Job job) {
    int lane = threadIdx.x % 32;
    int first_row = threadIdx.x / 32 * 16;
    float scale[2] = {__fdividef(1, warp_sum<4>(softmax.sum[0])), __fdividef(1, warp_sum<4>(softmax.sum[1]))};
    pin(out);
    wait_for_stores<0>();
    __syncwarp();  // the TMA has read the last job's rows before they are overwritten
#pragma unroll
    for (int d = 0; d < D / 16; ++d) {
      unsigned matrices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &out[2 * d + i / 2][i % 2 * 2];
        matrices[i] = pack_halves(pair[0] * scale[i % 2], pair[1] * scale[i % 2]);
      }
      store_matrices(tile + swizzled<D>(first_row + lane % 16, 16 * d + lane / 16 * 8), matrices);
    }
    publish_shared_writes();
    __syncwarp();  // the rows are whole before the TMA reads them
    if (lane == 0) {
      start_tile_store(y, tile + first_row * D, job.b, job.first_query + first_row, blockIdx.x * D);
      close_store_group();
    }
  }
};

__device__ inline void attend(Rows& rows, Shared& shared, Turn<STAGES>& turn, const Tile& q, Job job, Sizes sizes) {
  VisibleKeys tiles = job.key_tiles(sizes);
  pin(rows.out);

  // The first step has no values to mix yet.
  int stage = shared.stages.wait(turn);
  open_wgmma_group();
  rows.start_scores(q, shared.k[stage]);
  wait_for_wgmmas<0>();
  shared.stages.release(turn);
  rows.weigh(job.first_query, tiles[0] * TILE, sizes);
  rows.pack_weights();

#pragma unroll 1
  for (int step = 1; step < tiles.count; ++step) {
    stage = shared.stages.wait(turn);
    open_wgmma_group();
    rows.start_scores(q, shared.k[stage]);
    rows.start_values(shared.v[stage]);  // with the weights of the step before
    wait_for_wgmmas<OVERLAP ? 1 : 0>();  // the scores are there. With OVERLAP, the values are still being mixed
    rows.weigh(job.first_query, tiles[step] * TILE, sizes);
    wait_for_wgmmas<0>();  // `out` is whole before it is corrected, and the old weights are free to overwrite
    shared.stages.release(turn);
    rows.correct();
    rows.pack_weights();
  }

  // The last step has no keys left.
  stage = shared.stages.wait(turn);
  open_wgmma_group();
  rows.start_values(shared.v[stage]);
  wait_for_wgmmas<0>();
  shared.stages.release(turn);
}

__device__ inline void consume(Shared& shared, const TensorMap& y, Sizes sizes) {
  Turn<2> q_turn;
  Turn<STAGES> turn;
  Job job(0, sizes);
  for (int round = 0; job.exists(); job = Job(++round, sizes)) {
    Rows rows;
    attend(rows, shared, turn, shared.q[shared.queries.wait(q_turn)], job, sizes);
    shared.queries.release(q_turn);
    rows.store(y, shared.y, job);
  }
  wait_for_stores<0>();  // shared memory must outlive the copies that read it
}

// Both maps see their array as (sequence, token, column), so a tile never runs on into the next sequence.
extern "C" __global__ void __launch_bounds__(WARPGROUP + 32, BLOCKS)
    attention(const __grid_constant__ TensorMap y, const __grid_constant__ TensorMap qkv, int B, int T, int window,
              int sinks) {
  extern __shared__ __align__(1024) Shared shared[];
  if (threadIdx.x == 0) {
    shared->queries.init();
    shared->stages.init();
  } else if (threadIdx.x == WARPGROUP) {
    qkv.prefetch();
    y.prefetch();
  }
  __syncthreads();  // the barriers exist before anyone arrives at them
  let_next_kernel_start();

  // The shuffle lets the compiler know that a warp's lanes all go the same way.
  if (__shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0) == 0) {
    consume(*shared, y, {B, T, window, sinks});
  } else if (threadIdx.x == WARPGROUP) {
    produce(*shared, qkv, {B, T, window, sinks});
  }
}
