// A block owns QUERIES queries of one head; a warp owns ROW_TILES tiles of 16 of them. Tiles of KEYS keys stream past.
// New since flash_simt.cu: both products run on tensor cores. The scores stay in registers, as mma leaves them in just
// the layout that the next mma takes as its operand. The next tile of keys and values is copied while this one is used.
#include "common/copy.cuh"
#include "common/mask.cuh"
#include "common/overlap.cuh"
#include "common/reduce.cuh"

constexpr int D = HEAD_SIZE;
constexpr int WARP_QUERIES = 16 * ROW_TILES;
constexpr int QUERIES = WARPS * WARP_QUERIES;

// Starts to copy ROWS tokens' vectors into a swizzled tile. Past the end, the last token repeats; the mask hides it.
template <int ROWS>
__device__ inline void copy_tile(half* tile, const half* vectors, int first, int T, int stride) {
  constexpr int PACKS = ROWS * D / 8;
#pragma unroll
  for (int done = 0; done < PACKS; done += 32 * WARPS) {
    unsigned pack = done + threadIdx.y * 32 + threadIdx.x;
    int row = pack / (D / 8);
    int column = pack % (D / 8) * 8;
    if (PACKS % (32 * WARPS) == 0 || pack < PACKS) {
      start_copy(tile + swizzled<D>(row, column), vectors + size_t(min(first + row, T - 1)) * stride + column);
    }
  }
}

// The running softmax of one tile of 16 queries. A lane has a part in two rows: `lower` is 0 or 1.
struct Rows {
  float maximum[2] = {MINUS_INFINITY, MINUS_INFINITY};
  float sum[2] = {};         // of this lane's weights alone; the four lanes of a row add theirs up at the end
  float out[D / 8][4] = {};  // the weighted sum of the values, not yet divided by the sum

  // Turns scores into weights, exp(score - maximum), and rescales what came before if the maximum has grown.
  __device__ void weigh(float (&scores)[KEYS / 8][4]) {
    const float scale = 1.4426950409f / sqrtf(D);  // log2(e) too, as the hardware's exponential is exp2
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      float highest = maximum[lower];
#pragma unroll
      for (auto& tile : scores) {
        highest = fmaxf(highest, fmaxf(tile[2 * lower], tile[2 * lower + 1]));
      }
      highest = warp_max<4>(highest);
      // A window can hide every key so far, and infinity minus infinity would be NaN.
      float shift = highest == MINUS_INFINITY ? 0.0f : highest * scale;
      float rescale = fast_exp2(maximum[lower] * scale - shift);
      maximum[lower] = highest;
      sum[lower] *= rescale;
#pragma unroll
      for (int i = 2 * lower; i < 2 * lower + 2; ++i) {
#pragma unroll
        for (auto& tile : out) {
          tile[i] *= rescale;
        }
#pragma unroll
        for (auto& tile : scores) {
          tile[i] = fast_exp2(tile[i] * scale - shift);
          sum[lower] += tile[i];
        }
      }
    }
  }
};

// scores = q k^T
__device__ inline void score_keys(float (&scores)[ROW_TILES][KEYS / 8][4], const unsigned (&q)[ROW_TILES][D / 16][4],
                                  const half* k_tile) {
#pragma unroll
  for (int d = 0; d < D / 16; ++d) {
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n) {
      unsigned k[4];
      load_b<D>(k, k_tile, 16 * n, 16 * d);
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        mma(scores[m][2 * n], q[m][d], k[0], k[1]);
        mma(scores[m][2 * n + 1], q[m][d], k[2], k[3]);
      }
    }
  }
}

__device__ inline void hide_keys(float (&scores)[KEYS / 8][4], int first_query, int first_key, int window, int sinks) {
#pragma unroll
  for (int n = 0; n < KEYS / 8; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int query = first_query + threadIdx.x / 4 + i / 2 * 8;
      int key = first_key + 8 * n + threadIdx.x % 4 * 2 + i % 2;
      scores[n][i] = is_visible(key, query, window, sinks) ? scores[n][i] : MINUS_INFINITY;
    }
  }
}

// out += weights v
__device__ inline void mix_values(Rows (&rows)[ROW_TILES], const float (&weights)[ROW_TILES][KEYS / 8][4],
                                  const half* v_tile) {
#pragma unroll
  for (int n = 0; n < KEYS / 16; ++n) {
#pragma unroll
    for (int d = 0; d < D / 16; ++d) {
      unsigned v[4];
      load_b_transposed<D>(v, v_tile, 16 * n, 16 * d);
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        const float* left = weights[m][2 * n];
        const float* right = weights[m][2 * n + 1];
        unsigned a[4] = {pack_halves(left[0], left[1]), pack_halves(left[2], left[3]), pack_halves(right[0], right[1]),
                         pack_halves(right[2], right[3])};
        mma(rows[m].out[2 * d], a, v[0], v[1]);
        mma(rows[m].out[2 * d + 1], a, v[2], v[3]);
      }
    }
  }
}

__device__ inline void store_rows(half* y, const Rows& rows, int first_query, int T, int C) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    float scale = 1.0f / warp_sum<4>(rows.sum[lower]);
    int query = first_query + threadIdx.x / 4 + 8 * lower;
    if (query < T) {
#pragma unroll
      for (int d = 0; d < D / 8; ++d) {
        half2 pair = __floats2half2_rn(rows.out[d][2 * lower] * scale, rows.out[d][2 * lower + 1] * scale);
        *reinterpret_cast<half2*>(y + size_t(query) * C + 8 * d + threadIdx.x % 4 * 2) = pair;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attention(half* y, const half* qkv, int T, int H, int window, int sinks) {
  extern __shared__ __align__(128) half shared[];
  half* q_tile = shared;
  half* kv_tiles = shared + QUERIES * D;  // two stages, each a tile of keys and a tile of values

  int C = H * D;
  size_t b = blockIdx.x / H;
  int h = blockIdx.x % H;
  qkv += b * T * 3 * C + h * D;
  y += b * T * C + h * D;
  int block_query = (gridDim.y - 1 - blockIdx.y) * QUERIES;  // late queries have the most keys, so they start first
  int warp_query = block_query + threadIdx.y * WARP_QUERIES;
  VisibleKeys tiles = visible_tiles(block_query, min(block_query + QUERIES, T) - 1, window, sinks, KEYS);

  auto copy_stage = [&](int step) {
    half* k_tile = kv_tiles + step % 2 * 2 * KEYS * D;
    copy_tile<KEYS>(k_tile, qkv + C, tiles[step] * KEYS, T, 3 * C);
    copy_tile<KEYS>(k_tile + KEYS * D, qkv + 2 * C, tiles[step] * KEYS, T, 3 * C);
    close_copy_group();
  };
  let_next_kernel_start();
  wait_for_previous_kernel();
  copy_tile<QUERIES>(q_tile, qkv, block_query, T, 3 * C);
  copy_stage(0);
  wait_for_copies<0>();
  __syncthreads();  // the queries and the first stage are whole before anyone reads them

  unsigned q[ROW_TILES][D / 16][4];
#pragma unroll
  for (int m = 0; m < ROW_TILES; ++m) {
#pragma unroll
    for (int d = 0; d < D / 16; ++d) {
      load_a<D>(q[m][d], q_tile, threadIdx.y * WARP_QUERIES + 16 * m, 16 * d);
    }
  }

  Rows rows[ROW_TILES];
  for (int step = 0; step < tiles.count; ++step) {
    if (step + 1 < tiles.count) {
      copy_stage(step + 1);
    }
    const half* k_tile = kv_tiles + step % 2 * 2 * KEYS * D;
    int first_key = tiles[step] * KEYS;
    int last_query = warp_query + WARP_QUERIES - 1;
    if (first_key <= last_query) {
      float scores[ROW_TILES][KEYS / 8][4] = {};
      score_keys(scores, q, k_tile);
      bool on_an_edge = first_key + KEYS - 1 > warp_query || first_key < last_query - window;
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        if (on_an_edge) {
          hide_keys(scores[m], warp_query + 16 * m, first_key, window, sinks);
        }
        rows[m].weigh(scores[m]);
      }
      mix_values(rows, scores, k_tile + KEYS * D);
    }
    wait_for_copies<0>();
    __syncthreads();  // the next stage is whole, and everyone has left this one before it is overwritten
  }

#pragma unroll
  for (int m = 0; m < ROW_TILES; ++m) {
    store_rows(y, rows[m], warp_query + 16 * m, T, C);
  }
}
