// Bytes that a decode step reads once: the weights, and the KV cache. On Hopper they are marked, so that L2 drops them
// first. Earlier cards do a plain copy.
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
