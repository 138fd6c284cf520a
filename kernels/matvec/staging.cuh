// What staged.cu uses of Hopper: the TMA loads a block's weights, and two blocks of a cluster can share a sum.
#pragma once
#include "common/streaming.cuh"
#if __CUDA_ARCH__ >= 900
#include "common/mbarrier.cuh"
#endif

// Copies LENGTH halves of each of COUNT rows to shared memory, STRIDE apart, and returns when they are there.
// The whole block calls it. Ordinary loads that wait for DRAM delay the loads of other kernels on the same
// multiprocessor, and the TMA's copies do not.
template <int COUNT, int LENGTH, int STRIDE, class Source>
__device__ inline void stage_rows(half* target, Source source_of_row) {
  int thread = threadIdx.y * 32 + threadIdx.x;
#if __CUDA_ARCH__ >= 900
  __shared__ MBarrier landed;
  if (thread == 0) {
    landed.init(1);
  }
  __syncthreads();  // the barrier is ready before anything arrives at it
  if (thread == 0) {
    landed.arrive_and_expect(COUNT * LENGTH * sizeof(half));
  }
  if (threadIdx.x == 0) {
    for (int row = threadIdx.y; row < COUNT; row += WARPS) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
          :
          : "r"(shared_address(target + row * STRIDE)), "l"(source_of_row(row)), "n"(LENGTH * 2),
            "r"(shared_address(&landed)), "l"(evict_first())
          : "memory");
    }
  }
  landed.wait(0);
#else
  for (int i = 8 * thread; i < COUNT * LENGTH; i += 8 * 32 * WARPS) {
    copy_now(target + i / LENGTH * STRIDE + i % LENGTH, source_of_row(i / LENGTH) + i % LENGTH);
  }
  __syncthreads();  // the rows are whole before anyone reads them
#endif
}

#if SPLIT == 2
#define CLUSTER __cluster_dims__(1, 1, 2)

// The two blocks of a cluster each sum half of K. The second writes its sums into the first one's shared memory.
template <int COUNT>
struct Handover {
  float2 sums[COUNT];
  MBarrier landed;

  __device__ void open() {
    bool leads = threadIdx.x == 0 && threadIdx.y == 0;
    if (leads) {
      landed.init(1);
    }
    __syncthreads();  // the barrier is ready before anything arrives at it
    if (leads) {
      landed.arrive_and_expect(sizeof(sums));
    }
    // Both blocks are running, with their barriers ready, before one writes to the other.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  // The first block gets the whole sum.
  __device__ float2 join(int index, float2 own) {
    if (blockIdx.z == 0) {
      landed.wait(0);
      return {own.x + sums[index].x, own.y + sums[index].y};
    }
    asm volatile(
        "{ .reg .b32 place, barrier;"
        "mapa.shared::cluster.u32 place, %0, 0;"
        "mapa.shared::cluster.u32 barrier, %1, 0;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [place], {%2, %3}, [barrier]; }"
        :
        : "r"(shared_address(sums + index)), "r"(shared_address(&landed)), "f"(own.x), "f"(own.y)
        : "memory");
    return own;
  }
};
#else
#define CLUSTER

template <int COUNT>
struct Handover {
  __device__ void open() {
  }

  __device__ float2 join(int, float2 own) {
    return own;
  }
};
#endif
