// A block owns a run of KEYS keys of one head. A team of D / 8 lanes owns a key at a time; a lane, 8 of its dimensions.
// New since naive.cu: the keys are split, and every part keeps its own running softmax. Parts merge exactly, so teams
// merge into warps, warps into the block, and the last block to finish merges the blocks.
#include "common/mask.cuh"
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"
#include "decode_attention/cache.cuh"

constexpr int D = HEAD_SIZE;
constexpr int TEAM = D / 8;
constexpr int TEAMS = THREADS / TEAM;
constexpr int WARPS = THREADS / 32;

// A softmax over some of the keys: the sums of their weights and weighted values, with weights exp(score - maximum).
struct Part {
  float mixed[D];
  float maximum;
  float sum;
};

// Merges parts in a fixed order, for dimension d. The result is (mixed[d], maximum, sum).
template <class Parts>
__device__ inline float3 merge(Parts parts, int count, int d) {
  float maximum = INITIAL_MAXIMUM;
  for (int i = 0; i < count; ++i) {
    maximum = fmaxf(maximum, parts[i].maximum);
  }
  float mixed = 0.0f;
  float sum = 0.0f;
  for (int i = 0; i < count; ++i) {
    float shrink = __expf(parts[i].maximum - maximum);
    mixed += shrink * parts[i].mixed[d];
    sum += shrink * parts[i].sum;
  }
  return {mixed, maximum, sum};
}

// Adds up the lanes that own the same dimensions: one in each team of the warp.
__device__ inline float sum_over_teams(float value) {
#pragma unroll
  for (int distance = TEAM; distance < 32; distance *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

// This warp's share of visible[first] to visible[end - 1].
__device__ inline void attend(Part& part, const Head& head, const VisibleKeys& visible, int first, int end) {
  int team = threadIdx.x / TEAM;
  int d = threadIdx.x % TEAM * 8;
  Pack<8, Real> query = load_pack<8>(head.query + d);
  float maximum = INITIAL_MAXIMUM;
  float sum = 0.0f;
  float mixed[8] = {};

  for (int base = first; base < end; base += UNROLL * TEAMS) {
    // All the loads of a round start before any is used, so the round waits for memory once.
    Pack<8, Real> keys[UNROLL];
    Pack<8, Real> values[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      int at = visible[min(base + u * TEAMS + team, end - 1)];
      keys[u] = load_pack<8>(head.key(at) + d);
      values[u] = load_pack<8>(head.value(at) + d);
    }
    keep_loads_above();
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      float score = 0.0f;
      for (int i = 0; i < 8; ++i) {
        score += float(query.at[i]) * float(keys[u].at[i]);
      }
      score = warp_sum<TEAM>(score) * rsqrtf(D);
      score = base + u * TEAMS + team < end ? score : MINUS_INFINITY;
      float highest = fmaxf(maximum, score);
      float shrink = __expf(maximum - highest);
      float weight = __expf(score - highest);
      maximum = highest;
      sum = sum * shrink + weight;
      for (int i = 0; i < 8; ++i) {
        mixed[i] = mixed[i] * shrink + weight * float(values[u].at[i]);
      }
    }
  }

  float highest = warp_max(maximum);
  float shrink = __expf(maximum - highest);
  sum = sum_over_teams(sum * shrink);
  for (int i = 0; i < 8; ++i) {
    mixed[i] = sum_over_teams(mixed[i] * shrink);
    if (threadIdx.x % 32 < TEAM) {
      part.mixed[d + i] = mixed[i];
    }
  }
  if (threadIdx.x % 32 == 0) {
    part.maximum = highest;
    part.sum = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 768 / THREADS)
    decode_attention(Real* y, Real* keys, Real* values, Part* partials, unsigned* arrivals, const Real* qkv,
                     const int* starts, int T, int S, int H, int window, int sinks) {
  static_assert(THREADS >= D && THREADS % 32 == 0, "a thread merges one dimension");
  __shared__ Part of_warp[WARPS];
  let_next_kernel_start();
  wait_for_previous_kernel();
  Head head(keys, values, qkv, starts, T, S, H, D);
  VisibleKeys visible(head.position, window, sinks);

  // The grid is sized for a full cache, so that a CUDA graph can replay it. Blocks with no keys yet leave.
  int split = blockIdx.z;
  int splits = (visible.count + KEYS - 1) / KEYS;
  if (split >= splits) {
    return;
  }
  attend(of_warp[threadIdx.x / 32], head, visible, split * KEYS, min((split + 1) * KEYS, visible.count));
  if (split == 0) {
    head.append();
  }
  __syncthreads();  // every warp's part is there before they are merged

  int d = threadIdx.x % D;
  bool writes = threadIdx.x < D;
  size_t owner = size_t(blockIdx.x) * H + blockIdx.y;
  float3 merged = merge(of_warp, WARPS, d);
  if (splits > 1) {
    volatile Part* of_block = partials + owner * gridDim.z;  // volatile, so that no stale copy is read from L1
    if (writes) {
      of_block[split].mixed[d] = merged.x;
    }
    if (threadIdx.x == 0) {
      of_block[split].maximum = merged.y;
      of_block[split].sum = merged.z;
    }
    __threadfence();
    __syncthreads();  // the whole part is visible to other blocks before this one is counted
    // atomicInc wraps to 0 at the last arrival, which leaves the counter ready for the next launch.
    bool last = threadIdx.x == 0 && atomicInc(arrivals + owner, splits - 1) == splits - 1;
    if (!__syncthreads_or(last)) {
      return;
    }
    __threadfence();
    merged = merge(of_block, splits, d);
  }
  if (writes) {
    y[owner * D + d] = Real(merged.x / merged.z);
  }
}
