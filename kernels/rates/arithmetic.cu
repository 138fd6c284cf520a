// How fast a multiprocessor computes. Each thread keeps CHAINS sums that do not depend on each other, so no instruction
// waits for the one before it, and nothing touches memory until the end.
#include "common/basics.cuh"
#include "common/tensor_core.cuh"

// Number is float or double.
extern "C" __global__ void multiply_add(Number* totals, Number step, int laps) {
  Number sums[CHAINS];
  for (int chain = 0; chain < CHAINS; ++chain) {
    sums[chain] = chain;
  }
#pragma unroll 16
  for (int lap = 0; lap < laps; ++lap) {
    for (Number& sum : sums) {
      sum = sum * step + step;
    }
  }
  Number total = 0;
  for (Number sum : sums) {
    total += sum;
  }
  totals[thread_in_grid()] = total;
}

// Every operand is `step`, so each mma adds 16 step^2 to each of its sums.
extern "C" __global__ void multiply_tiles(float* totals, float step, int laps) {
  unsigned pair = pack_halves(step, step);
  float sums[CHAINS][4];
  for (int i = 0; i < 4 * CHAINS; ++i) {
    sums[i / 4][i % 4] = i;
  }
#pragma unroll 4
  for (int lap = 0; lap < laps; ++lap) {
    for (auto& fragment : sums) {
      mma(fragment, {pair, pair, pair, pair}, pair, pair);
    }
  }
  float total = 0.0f;
  for (int i = 0; i < 4 * CHAINS; ++i) {
    total += sums[i / 4][i % 4];
  }
  totals[thread_in_grid()] = total;
}
