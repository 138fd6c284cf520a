// SPLITS blocks share a BLOCK_M x BLOCK_N patch of y, and each sums over its own part of K.
// New since pipelined.cu: a y of few patches can now fill the GPU. Adding the parts with atomics would round them in
// whatever order the blocks finish. Instead the last block adds them in a fixed order, so every run gives the same
// bits.
#include "matmul/tiles.cuh"

// One block's sums, laid out so that the lanes of a warp store, and load, adjacent packs.
struct alignas(16) Partial {
  float sums[WARP_M / 16][WARP_N / 8][THREADS][4];
};

// Publishes this block's sums. The last of a patch's blocks to do so gets true, and the total of them all in `sums`.
__device__ inline bool add_up(Sums& sums, Partial* partials, unsigned* arrivals) {
  unsigned thread = (threadIdx.z * WARPS_N + threadIdx.y) * 32 + threadIdx.x;
  size_t patch = blockIdx.y * gridDim.x + blockIdx.x;
  auto pack_of = [&](int split, int i, int j) {
    return reinterpret_cast<float4*>(partials[patch * SPLITS + split].sums[i][j][thread]);
  };
#pragma unroll
  for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
    for (int j = 0; j < WARP_N / 8; ++j) {
      *pack_of(blockIdx.z, i, j) = {sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]};
      sums[i][j][0] = sums[i][j][1] = sums[i][j][2] = sums[i][j][3] = 0.0f;
    }
  }
  __threadfence();  // other blocks see this thread's sums before they see the count
  __syncthreads();  // every thread has stored its sums before the block is counted
  // atomicInc wraps around to 0, which readies the count for the next launch. The barrier tells every thread.
  if (!__syncthreads_or(thread == 0 && atomicInc(&arrivals[patch], SPLITS - 1) == SPLITS - 1)) {
    return false;
  }
  __threadfence();  // the other blocks' sums are read after the count, not before it

  for (int split = 0; split < SPLITS; ++split) {
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
      for (int j = 0; j < WARP_N / 8; ++j) {
        float4 part = __ldcg(pack_of(split, i, j));  // from L2, which all SMs share
        sums[i][j][0] += part.x;
        sums[i][j][1] += part.y;
        sums[i][j][2] += part.z;
        sums[i][j][3] += part.w;
      }
    }
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K, Partial* partials,
           unsigned* arrivals) {
  static_assert(STAGES >= 2, "one stage is multiplied while another is filled");
  extern __shared__ __align__(128) Stage stages[];
  int m = blockIdx.y * BLOCK_M;
  int n = blockIdx.x * BLOCK_N;
  int all_steps = (K + BLOCK_K - 1) / BLOCK_K;
  int first_step = all_steps * blockIdx.z / SPLITS;
  int steps = all_steps * (blockIdx.z + 1) / SPLITS - first_step;

  // Past the end the groups are empty, but they are still closed, so that counting them stays simple.
  auto start_filling = [&](int step) {
    if (step < steps) {
      fill<start_copy>(stages[step % STAGES], x, w, m, n, (first_step + step) * BLOCK_K, M, N, K);
    }
    close_copy_group();
  };
  for (int step = 0; step < STAGES - 1; ++step) {
    start_filling(step);
  }

  Sums sums = {};
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step's stage is whole, and everyone has left the last one, which is refilled next
    start_filling(step + STAGES - 1);
    multiply(sums, stages[step % STAGES]);
  }
  if (add_up(sums, partials, arrivals)) {
    store(y, sums, bias, m, n, M, N);
  }
}
