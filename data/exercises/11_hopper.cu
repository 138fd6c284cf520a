// wgmma.cu's ring in miniature, with an A100's instructions. A block owns a 16 x 16 patch of y.
// Warp 0, the producer, fills the stages. Warp 1, the consumer, multiplies them.
#include "common/copy.cuh"
#include "common/mbarrier.cuh"

struct Stage {
  half x[16 * 16];
  half w[16 * 16];
};

extern "C" __global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  __shared__ __align__(128) Stage stages[STAGES];
  __shared__ MBarrier full[STAGES];   // the stage's tiles have landed
  __shared__ MBarrier empty[STAGES];  // the consumer has left the stage
  int lane = threadIdx.x;
  int m = blockIdx.y * 16;
  int n = blockIdx.x * 16;
  int steps = (K + 15) / 16;
  if (threadIdx.y == 0 && lane < STAGES) {
    full[lane].init(32);
    empty[lane].init(32);
  }
  __syncthreads();  // the barriers exist before anyone uses them

  if (threadIdx.y == 0) {
    int row = lane / 2;
    int column = lane % 2 * 8;
    for (int step = 0; step < steps; ++step) {
      int stage = step % STAGES;
      int lap = step / STAGES;
      bool exists = 16 * step + column < K;
      int k = exists ? 16 * step + column : 0;
      empty[stage].wait((lap + 1) % 2);
      start_copy(stages[stage].x + swizzled<16>(row, column), x + size_t(min(m + row, M - 1)) * K + k, exists);
      start_copy(stages[stage].w + swizzled<16>(row, column), w + size_t(min(n + row, N - 1)) * K + k, exists);
      full[stage].arrive_after_copies();
    }
    return;
  }

  float sums[2][4] = {};
  for (int step = 0; step < steps; ++step) {
    int stage = step % STAGES;
    unsigned a[4], b[4];
    full[stage].wait(0);
    empty[stage].arrive();
    load_a<16>(a, stages[stage].x, 0, 0);
    load_b<16>(b, stages[stage].w, 0, 0);
    mma(sums[0], a, b[0], b[1]);
    mma(sums[1], a, b[2], b[3]);
  }
  for (int i = 0; i < 8; ++i) {
    int row = m + lane / 4 + i / 2 % 2 * 8;
    int column = n + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < M && column < N) {
      y[size_t(row) * N + column] = Out(sums[i / 4][i % 4] + bias[column]);
    }
  }
}
