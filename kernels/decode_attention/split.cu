// A block owns a run of KEYS keys of one head. D / 8 lanes form a group, which owns one key at a time.
// New since naive.cu: the keys are split, as in flash-decoding, and each group keeps its own online softmax. Such
// partial results merge exactly: groups into warps, warps into the block, and the last block to finish merges the
// blocks.
#include "common/mask.cuh"
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"
#include "decode_attention/cache.cuh"

constexpr int D = HEAD_SIZE;
constexpr int GROUP_LANES = D / 8;
constexpr int GROUPS = THREADS / GROUP_LANES;
constexpr int WARPS = THREADS / 32;

// A softmax over some of the keys: the sums of their weights and weighted values, with weights exp(score - maximum).
struct Partial {
  float weighted[D];
  float maximum;
  float sum;
};

// Merges partial results in a fixed order, for dimension d. The result is (weighted[d], maximum, sum).
template <class Partials>
__device__ inline float3 merge(Partials partials, int count, int d) {
  float maximum = INITIAL_MAXIMUM;
  for (int i = 0; i < count; ++i) {
    maximum = fmaxf(maximum, partials[i].maximum);
  }
  float weighted = 0.0f;
  float sum = 0.0f;
  for (int i = 0; i < count; ++i) {
    float rescale = __expf(partials[i].maximum - maximum);
    weighted += rescale * partials[i].weighted[d];
    sum += rescale * partials[i].sum;
  }
  return {weighted, maximum, sum};
}

// Adds up the lanes that own the same dimensions: one in each group of the warp.
__device__ inline float sum_over_groups(float value) {
#pragma unroll
  for (int distance = GROUP_LANES; distance < 32; distance *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

// Attends to this warp's share of visible[first] to visible[end - 1].
__device__ inline void attend(Partial& partial, const Head& head, const VisibleKeys& visible, int first, int end) {
  int group = threadIdx.x / GROUP_LANES;
  int d = threadIdx.x % GROUP_LANES * 8;
  Pack<8, Real> query = load_pack<8>(head.query + d);
  float maximum = INITIAL_MAXIMUM;
  float sum = 0.0f;
  float weighted[8] = {};

  for (int base = first; base < end; base += UNROLL * GROUPS) {
    // All the loads of a round start before any is used, so the round waits for memory once.
    Pack<8, Real> keys[UNROLL];
    Pack<8, Real> values[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      int at = visible[min(base + u * GROUPS + group, end - 1)];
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
      score = warp_sum<GROUP_LANES>(score) * rsqrtf(D);
      score = base + u * GROUPS + group < end ? score : MINUS_INFINITY;
      float highest = fmaxf(maximum, score);
      float rescale = __expf(maximum - highest);
      float weight = __expf(score - highest);
      maximum = highest;
      sum = sum * rescale + weight;
      for (int i = 0; i < 8; ++i) {
        weighted[i] = weighted[i] * rescale + weight * float(values[u].at[i]);
      }
    }
  }

  float highest = warp_max(maximum);
  float rescale = __expf(maximum - highest);
  sum = sum_over_groups(sum * rescale);
  for (int i = 0; i < 8; ++i) {
    weighted[i] = sum_over_groups(weighted[i] * rescale);
    if (threadIdx.x % 32 < GROUP_LANES) {
      partial.weighted[d + i] = weighted[i];
    }
  }
  if (threadIdx.x % 32 == 0) {
    partial.maximum = highest;
    partial.sum = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 768 / THREADS)
    decode_attention(Real* y, Real* keys, Real* values, Partial* partials, unsigned* arrivals, const Real* qkv,
                     const int* starts, int T, int S, int H, int window, int sinks) {
  static_assert(THREADS >= D && THREADS % 32 == 0, "a thread merges one dimension");
  __shared__ Partial of_warp[WARPS];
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
  __syncthreads();  // every warp's partial result is there before they are merged

  int d = threadIdx.x % D;
  bool writes = threadIdx.x < D;
  size_t owner = size_t(blockIdx.x) * H + blockIdx.y;
  float3 merged = merge(of_warp, WARPS, d);
  if (splits > 1) {
    volatile Partial* of_block = partials + owner * gridDim.z;  // volatile, so that no stale copy is read from L1
    if (writes) {
      of_block[split].weighted[d] = merged.x;
    }
    if (threadIdx.x == 0) {
      of_block[split].maximum = merged.y;
      of_block[split].sum = merged.z;
    }
    __threadfence();
    __syncthreads();  // other blocks see the partial result before this block is counted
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
