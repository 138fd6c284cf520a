// A warp owns one row of qkv, and clears it if it is padding. Attention gives padding a weight of zero, but zero times
// a value that has overflowed is NaN, which would spread to real tokens.
#include "common/basics.cuh"
#include "common/overlap.cuh"

extern "C" __global__ void clear_padding(Real* qkv, const int* lengths, int M, int T, int N) {
  let_next_kernel_start();
  size_t row = thread_in_grid() / 32;
  bool is_padding = row < M && row % T >= lengths[row / T];
  wait_for_previous_kernel();  // which writes qkv
  if (is_padding) {
    for (int column = threadIdx.x % 32; column < N; column += 32) {
      qkv[row * N + column] = Real(0.0f);
    }
  }
}
