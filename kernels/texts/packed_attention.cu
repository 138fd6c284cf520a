// Flash attention over texts that lie end to end. A job is up to QUERIES queries of one text, and a block takes one
// head of one job after another. New since attention/flash.cu, whose helpers it uses: tiles are counted from the start
// of the job's own text, and end with its last query. So no key of another text is ever read.
#include "attention/flash.cu"

static_assert(ROW_TILES == 1, "a warp owns one tile of 16 queries");

struct Job {
  int text_row;     // where its text starts
  int first_query;  // counted from there
  int end;          // after its last query. A job whose end is 0 closes the list
};

__device__ inline void attend(half* y, const half* qkv, Job job, int C, int window, int sinks) {
  __shared__ __align__(128) half q_tile[QUERIES * D];
  __shared__ __align__(128) half kv_tiles[2][2][KEYS * D];  // two stages, each a tile of keys and a tile of values

  int warp_query = job.first_query + threadIdx.y * WARP_QUERIES;
  int last_query = warp_query + WARP_QUERIES - 1;
  VisibleKeys tiles = visible_tiles(job.first_query, job.end - 1, window, sinks, KEYS);
  auto copy_stage = [&](int step) {
    copy_tile<KEYS>(kv_tiles[step % 2][0], qkv + C, tiles[step] * KEYS, job.end, 3 * C);
    copy_tile<KEYS>(kv_tiles[step % 2][1], qkv + 2 * C, tiles[step] * KEYS, job.end, 3 * C);
    close_copy_group();
  };
  copy_tile<QUERIES>(q_tile, qkv, job.first_query, job.end, 3 * C);
  copy_stage(0);
  wait_for_copies<0>();
  __syncthreads();  // the queries and the first stage are whole before anyone reads them

  unsigned q[1][D / 16][4];
#pragma unroll
  for (int d = 0; d < D / 16; ++d) {
    load_a<D>(q[0][d], q_tile, threadIdx.y * WARP_QUERIES, 16 * d);
  }

  Rows rows[1];
  for (int step = 0; step < tiles.count; ++step) {
    if (step + 1 < tiles.count) {
      copy_stage(step + 1);
    }
    int first_key = tiles[step] * KEYS;
    if (first_key <= last_query && warp_query < job.end) {
      float scores[1][KEYS / 8][4] = {};
      score_keys(scores, q, kv_tiles[step % 2][0]);
      if (first_key + KEYS - 1 > warp_query || first_key < last_query - window) {
        hide_keys(scores[0], warp_query, first_key, window, sinks);
      }
      rows[0].weigh(scores[0]);
      mix_values(rows, scores, kv_tiles[step % 2][1]);
    }
    wait_for_copies<0>();
    __syncthreads();  // the next stage is whole, and everyone has left this one before it is overwritten
  }
  store_rows(y, rows[0], warp_query, job.end, C);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    packed_attention(half* y, const half* qkv, const int* jobs, int most_jobs, int window, int sinks) {
  int C = gridDim.x * D;
  int column = blockIdx.x * D;
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int index = blockIdx.y; index < most_jobs; index += gridDim.y) {
    Job job = reinterpret_cast<const Job*>(jobs)[index];
    if (job.end == 0) {
      return;
    }
    attend(y + size_t(job.text_row) * C + column, qkv + size_t(job.text_row) * 3 * C + column, job, C, window, sinks);
  }
}
