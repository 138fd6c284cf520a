// A block owns a BLOCK_M x BLOCK_N patch of y; a warp owns a part of it, in its tensor core's registers.
// New: ldmatrix and mma.sync by hand (see tiles.cuh). We know which lane holds which sum, so the bias, GELU and the
// residual are applied in registers. The tensor cores still stand idle while a stage is filled.
#include "matmul/tiles.cuh"

// This also loads what it will not keep, because behind a branch each load would wait for the one before it.
__device__ inline void copy_through_register(half* target, const half* source, bool exists) {
  uint4 pack = *reinterpret_cast<const uint4*>(source);
  unsigned keep = exists ? 0xffffffff : 0;
  *reinterpret_cast<uint4*>(target) = {pack.x & keep, pack.y & keep, pack.z & keep, pack.w & keep};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  extern __shared__ __align__(128) Stage stages[];
  int m = blockIdx.y * BLOCK_M;
  int n = blockIdx.x * BLOCK_N;
  int steps = (K + BLOCK_K - 1) / BLOCK_K;

  Sums sums = {};
  for (int step = 0; step < steps; ++step) {
    fill<copy_through_register>(stages[0], x, w, m, n, step * BLOCK_K, M, N, K);
    __syncthreads();  // the stage is whole before anyone reads it
    multiply(sums, stages[0]);
    __syncthreads();  // everyone has read the stage before it is overwritten
  }
  store(y, sums, bias, m, n, M, N);
}
