// A warp owns one element of y: one row of w times one row of x. A lane owns every 32nd pack of 16 bytes.
// Each weight is used once, so the time is the time to read w. DEPTH, which is K, is a compile-time constant: the loop
// unrolls, and a lane has all its loads in flight at once.
#include "common/epilogue.cuh"
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"

constexpr int COUNT = 16 / sizeof(Real);
constexpr int ROUNDS = (DEPTH + 32 * COUNT - 1) / (32 * COUNT);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    matvec(Out* y, const Real* x, const Real* w, const float* bias, int N) {
  let_next_kernel_start();
  size_t m = blockIdx.y;
  size_t n = blockIdx.x * WARPS + threadIdx.y;
  if (n >= N) {
    return;
  }
  int lane = threadIdx.x % 32;
  float own_bias = bias[n];
  Pack<COUNT, Real> weights[ROUNDS] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int k = (32 * round + lane) * COUNT;
    if (k < DEPTH) {
      weights[round] = load_pack<COUNT>(w + n * DEPTH + k);
    }
  }

  wait_for_previous_kernel();  // which writes x; the weights are on their way meanwhile
  Out old = y[m * N + n];
  Pack<COUNT, Real> inputs[ROUNDS] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int k = (32 * round + lane) * COUNT;
    if (k < DEPTH) {
      inputs[round] = load_pack<COUNT>(x + m * DEPTH + k);
    }
  }
  keep_loads_above();

  float sum = 0.0f;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    for (int i = 0; i < COUNT; ++i) {
      sum += float(weights[round].at[i]) * float(inputs[round].at[i]);
    }
  }
  sum = warp_sum(sum);
  if (lane == 0) {
    y[m * N + n] = finish(sum, own_bias, old);
  }
}
