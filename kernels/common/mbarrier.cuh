// A barrier in shared memory at which arriving and waiting are separate, and at which copies can arrive too.
// When all its arrivals are in, a phase ends and the next begins. A waiter names the phase by its parity.
#pragma once
#include "common/tensor_core.cuh"

struct MBarrier {
  unsigned long long state;

  // One thread calls this, and a barrier of the block follows.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  __device__ void arrive() {
    unsigned long long unused;
    asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(unused) : "r"(shared_address(this)) : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

#if __CUDA_ARCH__ >= 900
  // Arrives, and keeps the phase open until the TMA has delivered this many bytes.
  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
#endif

  // A new barrier is in a phase of parity 0, and the phase "before" it, of parity 1, counts as ended.
  __device__ bool has_ended(int parity) {
    unsigned ended;
    asm volatile(
        "{ .reg .pred p;"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"  // sleeps for a short while, unless the phase ends
#else
        "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return ended;
  }

  __device__ void wait(int parity) {
    while (!has_ended(parity)) {
    }
  }
};

// The slot of a ring buffer whose turn it is, for its producer or a consumer. CUTLASS calls this a PipelineState.
// Each lap of the ring is one phase of a slot's barriers.
template <int RING_SLOTS>
struct Turn {
  int slot = 0;
  int parity = 0;

  __device__ void advance() {
    if (++slot == RING_SLOTS) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// __syncthreads for some of a block's warps: THREADS threads meet at the barrier NUMBER, from 1 to 15.
template <int NUMBER, int THREADS>
__device__ inline void sync_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory");
}
