// A block owns one row. It appends the best token and moves the row's position on, so a step needs nothing of the host.
#include "common/overlap.cuh"
#include "sample/row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    sample(int* tokens, int* positions, const float* logits, int S, int V, int P) {
  wait_for_previous_kernel();
  Row row;
  load_row(row, logits, V, P);
  int position = positions[blockIdx.x] + 1;

  Best best;
#pragma unroll
  for (int slot = 0; slot < PER_THREAD; ++slot) {
    best.consider(nan_as_infinity(row[slot]), slot);
  }
  if (!isfinite(block_max(best.value))) {
    hold_row(tokens, position, S);
    return;
  }
  if (position < S) {
    best.append(tokens, positions, position, S);
  }
}
