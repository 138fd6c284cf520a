// A block owns one head of one row. A warp owns every WARPS-th tile of KEYS old keys, with their values.
// New since split.cu: the old keys do not depend on the query. So they go to shared memory while the kernels that make
// the query still run, and when it comes, tensor cores get through them quickly. Each warp has a ring of STAGES tiles.
#include "common/mask.cuh"
#include "common/overlap.cuh"
#include "common/reduce.cuh"
#include "common/streaming.cuh"

constexpr int D = HEAD_SIZE;

struct Tile {
  half keys[KEYS * D];
  half values[KEYS * D];
};

// A softmax over some of the keys: the sums of their weights and weighted values, with weights 2^(score - maximum).
struct Partial {
  float weighted[D];
  float maximum;
  float sum;
};

__device__ inline float scaled(float product) {
  return product * (1.4426950409f * rsqrtf(D));
}

// Starts to copy visible[first] and the keys after it, and their values. From `end` on the tile holds zeros.
__device__ inline void fetch(Tile& tile, const half* keys, const half* values, const VisibleKeys& visible, int first,
                             int end) {
  if (first < end) {
#pragma unroll
    for (int i = 0; i < KEYS * D / 256; ++i) {
      int row = (32 * i + threadIdx.x) / (D / 8);
      int d = threadIdx.x % (D / 8) * 8;
      bool exists = first + row < end;
      int offset = exists ? visible[first + row] * D + d : 0;
      start_last_copy(tile.keys + swizzled<D>(row, d), keys + offset, exists);
      start_last_copy(tile.values + swizzled<D>(row, d), values + offset, exists);
    }
  }
  close_copy_group();
}

// A warp's partial result, in registers. The one query fills the upper eight rows of an operand `a`, so every row of
// lanes gets every score. The scores then have the layout of an operand `b`, which the transposed values multiply.
struct Softmax {
  float maximum = INITIAL_MAXIMUM;
  float sum = 0.0f;
  float weighted[D / 16][4] = {};

  __device__ void add(const Tile& tile, int count, const unsigned (&query)[D / 8]) {
    int lane = threadIdx.x;
    float scores[KEYS / 8][4] = {};
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
#pragma unroll
      for (int d = 0; d < D; d += 16) {
        unsigned b[4];
        load_b<D>(b, tile.keys, key, d);
        mma(scores[key / 8], {query[d / 8], 0, query[d / 8 + 1], 0}, b[0], b[1]);
        mma(scores[key / 8 + 1], {query[d / 8], 0, query[d / 8 + 1], 0}, b[2], b[3]);
      }
    }

    float highest = maximum;
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      float& score = scores[i / 2][i % 2];
      score = i / 2 * 8 + lane % 4 * 2 + i % 2 < count ? scaled(score) : MINUS_INFINITY;
      highest = fmaxf(highest, score);
    }
    highest = warp_max<4>(highest);
    float rescale = fast_exp2(maximum - highest);
    maximum = highest;
    sum *= rescale;
    unsigned weights[KEYS / 8];
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) {
      float first = fast_exp2(scores[i][0] - highest);
      float second = fast_exp2(scores[i][1] - highest);
      sum += first + second;
      weights[i] = pack_halves(first, second);
    }

#pragma unroll
    for (int d = 0; d < D; d += 16) {
      weighted[d / 16][0] *= rescale;  // every column is the same, so only the even ones are rescaled
      weighted[d / 16][2] *= rescale;
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        unsigned a[4];
        load_matrices_transposed(a, tile.values + swizzled<D>(key + lane / 16 * 8 + lane % 8, d + lane / 8 % 2 * 8));
        mma(weighted[d / 16], a, weights[key / 8], weights[key / 8 + 1]);
      }
    }
  }

  __device__ void store(Partial& partial) const {
    int lane = threadIdx.x;
    float total = warp_sum<4>(sum);
    if (lane % 4 == 0) {
#pragma unroll
      for (int d = 0; d < D; d += 16) {
        partial.weighted[d + lane / 4] = weighted[d / 16][0];
        partial.weighted[d + lane / 4 + 8] = weighted[d / 16][2];
      }
    }
    if (lane == 0) {
      partial.maximum = maximum;
      partial.sum = total;
    }
  }
};

// The new token is a partial result by itself. A lane owns two of its dimensions, and puts them in the cache.
__device__ inline void add_new_token(Partial& partial, half* key, half* value, const half* qkv, int C) {
  int d = 2 * threadIdx.x;
  float product = 0.0f;
  if (d < D) {
    half2 q = *reinterpret_cast<const half2*>(qkv + d);
    half2 k = *reinterpret_cast<const half2*>(qkv + C + d);
    half2 v = *reinterpret_cast<const half2*>(qkv + 2 * C + d);
    *reinterpret_cast<half2*>(key + d) = k;
    *reinterpret_cast<half2*>(value + d) = v;
    partial.weighted[d] = v.x;
    partial.weighted[d + 1] = v.y;
    product = float(q.x) * float(k.x) + float(q.y) * float(k.y);
  }
  product = warp_sum(product);
  if (threadIdx.x == 0) {
    partial.maximum = scaled(product);
    partial.sum = 1.0f;
  }
}

// The bound holds a thread to 80 registers, which leaves room on the multiprocessor for the kernel before.
extern "C" __global__ void __launch_bounds__(32 * WARPS, WARPS < 24 ? 24 / WARPS : 1)
    decode_attention(half* y, half* keys, half* values, const half* qkv, const int* starts, int S, int H, int window,
                     int sinks) {
  static_assert(KEYS % 16 == 0, "mma takes 16 keys at a time");
  extern __shared__ __align__(128) Tile rings[];
  __shared__ Partial partials[WARPS + 1];
  let_next_kernel_start();
  int lane = threadIdx.x;
  int warp = threadIdx.y;
  size_t b = blockIdx.x / H;
  keys += size_t(blockIdx.x) * S * D;
  values += size_t(blockIdx.x) * S * D;
  qkv += (b * 3 * H + blockIdx.x % H) * D;

  // The position and the old keys are the work of earlier steps, and embed has waited for those.
  int position = starts[b];
  VisibleKeys visible(position, window, sinks);
  int old_keys = visible.count - 1;
  Tile* ring = rings + warp * STAGES;
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) {
    fetch(ring[stage], keys, values, visible, (stage * WARPS + warp) * KEYS, old_keys);
  }

  wait_for_previous_kernel();  // which writes qkv
  unsigned query[D / 8];
#pragma unroll
  for (int d = 0; d < D; d += 8) {
    query[d / 8] = *reinterpret_cast<const unsigned*>(qkv + d + lane % 4 * 2);
  }
  if (warp == WARPS - 1) {
    add_new_token(partials[WARPS], keys + position * D, values + position * D, qkv, H * D);
  }

  Softmax softmax;
  for (int stage = 0, first = warp * KEYS; first < old_keys; stage = (stage + 1) % STAGES, first += WARPS * KEYS) {
    wait_for_copies<STAGES - 1>();
    __syncwarp();  // every lane's copies have landed before the tile is read
    softmax.add(ring[stage], old_keys - first, query);
    __syncwarp();  // the tile has been read before it is filled again
    fetch(ring[stage], keys, values, visible, first + STAGES * WARPS * KEYS, old_keys);
  }
  softmax.store(partials[warp]);
  __syncthreads();  // every partial result is there before they are merged

  for (int d = warp * 32 + lane; d < D; d += 32 * WARPS) {
    float maximum = INITIAL_MAXIMUM;
#pragma unroll
    for (const Partial& partial : partials) {
      maximum = fmaxf(maximum, partial.maximum);
    }
    float weighted = 0.0f;
    float sum = 0.0f;
#pragma unroll
    for (const Partial& partial : partials) {
      float rescale = fast_exp2(partial.maximum - maximum);
      weighted += rescale * partial.weighted[d];
      sum += rescale * partial.sum;
    }
    y[size_t(blockIdx.x) * D + d] = half(__fdividef(weighted, sum));
  }
}
