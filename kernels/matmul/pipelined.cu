// A block owns a BLOCK_M x BLOCK_N patch of y; a warp owns a part of it, in its tensor core's registers.
// New since mma.cu: a ring of STAGES stages. While one is multiplied, cp.async fills the others.
#include "matmul/tiles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  static_assert(STAGES >= 2, "one stage is multiplied while another is filled");
  extern __shared__ __align__(128) Stage stages[];
  int m = blockIdx.y * BLOCK_M;
  int n = blockIdx.x * BLOCK_N;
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
