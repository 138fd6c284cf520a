// Bytes that a decode step reads once: the weights, and the KV cache. On Hopper they can be fetched ahead of their use,
// and marked so that L2 drops them first. Earlier cards do a plain copy.
#pragma once
#include "common/copy.cuh"

#if __CUDA_ARCH__ >= 900
__device__ inline unsigned long long evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#endif

// start_copy, for bytes that nobody will read again.
__device__ inline void start_last_copy(half* target, const half* source, bool exists) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(target)),
               "l"(source), "r"(exists ? 16 : 0), "l"(evict_first())
               : "memory");
#else
  start_copy(target, source, exists);
#endif
}

// One thread of each block calls this. Together they ask L2 to fetch an array, and nobody waits for it.
__device__ inline void prefetch_share(const void* array, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  unsigned share = (bytes / blocks / 128 + 1) * 128;
  unsigned first = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * share;
  if (first < bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(array) + first),
                 "r"(min(share, bytes - first)));
  }
#endif
}
