// FlashAttention-2 on plain cores. A block owns QUERIES queries of one head, and tiles of KEYS keys stream past them.
// A group of 8 lanes owns ROWS of the queries. A lane owns every 8th of their scores, and an 8th of their outputs.
// New since naive.cu: one kernel, and no T x T array. Each query keeps an online softmax, whose correction rescales
// its output so far along with its sum. A tile that the mask hides from the whole block is never loaded.
#include "common/mask.cuh"
#include "common/online.cuh"

constexpr int D = HEAD_SIZE;
constexpr int LANES = 8;
constexpr int GROUPS = 4 * WARPS;
constexpr int QUERIES = GROUPS * ROWS;
constexpr int LANE_KEYS = KEYS / LANES;
constexpr int RUN = D >= 32 ? 4 : 2;  // a lane's columns of the output come in runs of adjacent ones
constexpr int RUNS = D / LANES / RUN;
static_assert(KEYS % LANES == 0, "the lanes of a group share a tile's keys evenly");

// Rows are padded, so that those which a warp reads at once lie in different banks.
struct Tiles {
  float q[QUERIES][D + 4];
  float k[KEYS][D + 4];
  float v[KEYS][D + 4];
  float weights[QUERIES][KEYS + 8];
};

// Which of the block's queries is this group's row r.
__device__ inline int group_row(int r) {
  return r * GROUPS + threadIdx.y;
}

__device__ inline int run_column(int run) {
  return (run * LANES + threadIdx.x) * RUN;
}

// Past the end, the last token repeats; the mask hides it.
template <int TOKENS>
__device__ inline void copy_tile(float (&tile)[TOKENS][D + 4], const Real* vectors, int first, int T, int stride) {
#pragma unroll
  for (int done = 0; done < TOKENS * D; done += 32 * WARPS) {
    unsigned element = done + threadIdx.y * LANES + threadIdx.x;
    int row = element / D;
    int column = element % D;
    if (TOKENS * D % (32 * WARPS) == 0 || row < TOKENS) {
      tile[row][column] = float(vectors[size_t(min(first + row, T - 1)) * stride + column]);
    }
  }
}

// scores = q k^T. Each float that a lane loads serves a whole row or column of its scores.
__device__ inline void score_keys(float (&scores)[ROWS][LANE_KEYS], const Tiles& tiles) {
#pragma unroll 4
  for (int d = 0; d < D; d += 4) {
    Pack<4, float> k[LANE_KEYS];
#pragma unroll
    for (int n = 0; n < LANE_KEYS; ++n) {
      k[n] = load_pack<4>(&tiles.k[n * LANES + threadIdx.x][d]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      Pack<4, float> q = load_pack<4>(&tiles.q[group_row(r)][d]);
#pragma unroll
      for (int n = 0; n < LANE_KEYS; ++n) {
        for (int i = 0; i < 4; ++i) {
          scores[r][n] += q.at[i] * k[n].at[i];
        }
      }
    }
  }
}

// One query's running softmax. The group agrees on the maximum; each lane sums its own weights until the end.
struct Row : OnlineSoftmax {
  float out[RUNS * RUN] = {};  // the weighted sum of the values, not yet divided by the sum

  // Turns scores into weights, exp(score - maximum), and rescales what came before if the maximum has grown.
  __device__ void weigh(float* weights, const float (&scores)[LANE_KEYS]) {
    float highest = maximum;
    for (float score : scores) {
      highest = fmaxf(highest, score);
    }
    highest = warp_max<LANES>(highest);
    for (float& value : out) {
      value *= fast_exp(maximum - highest);
    }
    raise_to(highest);
    for (int n = 0; n < LANE_KEYS; ++n) {
      float weight = fast_exp(scores[n] - maximum);
      weights[n * LANES + threadIdx.x] = weight;
      sum += weight;
    }
  }
};

// out += weights v
__device__ inline void mix_values(Row (&rows)[ROWS], const Tiles& tiles) {
#pragma unroll 2
  for (int key = 0; key < KEYS; key += 4) {
    Pack<4, float> weights[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      weights[r] = load_pack<4>(&tiles.weights[group_row(r)][key]);
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        Pack<RUN, float> v = load_pack<RUN>(&tiles.v[key + n][run_column(run)]);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          for (int i = 0; i < RUN; ++i) {
            rows[r].out[run * RUN + i] += weights[r].at[n] * v.at[i];
          }
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attention(Real* y, const Real* qkv, int T, int H, int window, int sinks) {
  extern __shared__ __align__(16) float shared[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(shared);

  int C = H * D;
  size_t b = blockIdx.x / H;
  int h = blockIdx.x % H;
  qkv += b * T * 3 * C + h * D;
  y += b * T * C + h * D;
  int first_query = (gridDim.y - 1 - blockIdx.y) * QUERIES;  // late queries have the most keys, so they start first
  VisibleKeys key_tiles = visible_tiles(first_query, min(first_query + QUERIES, T) - 1, window, sinks, KEYS);
  copy_tile(tiles.q, qkv, first_query, T, 3 * C);

  Row rows[ROWS];
  for (int step = 0; step < key_tiles.count; ++step) {
    int first_key = key_tiles[step] * KEYS;
    copy_tile(tiles.k, qkv + C, first_key, T, 3 * C);
    copy_tile(tiles.v, qkv + 2 * C, first_key, T, 3 * C);
    __syncthreads();  // the tiles are whole before anyone reads them

    float scores[ROWS][LANE_KEYS] = {};
    score_keys(scores, tiles);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      for (int n = 0; n < LANE_KEYS; ++n) {
        bool visible = is_visible(first_key + n * LANES + threadIdx.x, first_query + group_row(r), window, sinks);
        scores[r][n] = visible ? scores[r][n] * (1.0f / sqrtf(D)) : MINUS_INFINITY;
      }
      rows[r].weigh(tiles.weights[group_row(r)], scores[r]);
    }
    __syncwarp();  // a group's weights are all written before its lanes read each other's

    mix_values(rows, tiles);
    __syncthreads();  // everyone has left the tiles before they are overwritten
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    float scale = 1.0f / warp_sum<LANES>(rows[r].sum);
    int query = first_query + group_row(r);
    if (query < T) {
      for (int i = 0; i < RUNS * RUN; ++i) {
        y[size_t(query) * C + run_column(i / RUN) + i % RUN] = Real(rows[r].out[i] * scale);
      }
    }
  }
}
