// A block owns a BLOCK_M x BLOCK_N patch of y; a warp owns a part of it, in its tensor core's registers.
// New since pipelined.cu: the order of the patches. Row by row, each row reads all of w, from DRAM if w outgrows L2.
// Here blocks go down GROUP rows before they move right, so GROUP blocks read a piece of w at about the same time.
#include "matmul/tiles.cuh"

// The patch of this block, as (column, row). Blocks start in the order of their number, blockIdx.x fastest.
__device__ inline uint2 patch_of_block() {
  unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
  unsigned first_row = blockIdx.y / GROUP * GROUP;
  unsigned rows = min(unsigned(GROUP), gridDim.y - first_row);  // the last group may be short
  unsigned in_group = block - first_row * gridDim.x;
  return {in_group / rows, first_row + in_group % rows};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  static_assert(STAGES >= 2, "one stage is multiplied while another is filled");
  extern __shared__ __align__(128) Stage stages[];
  uint2 patch = patch_of_block();
  int m = patch.y * BLOCK_M;
  int n = patch.x * BLOCK_N;
  int steps = (K + BLOCK_K - 1) / BLOCK_K;

  // Past the end the groups are empty, but they are still closed, so that counting them stays simple.
  auto start_filling = [&](int step) {
    if (step < steps) {
      fill<start_copy>(stages[step % STAGES], x, w, m, n, step * BLOCK_K, M, N, K);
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
  store(y, sums, bias, m, n, M, N);
}
