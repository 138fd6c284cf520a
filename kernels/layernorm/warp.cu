// A warp owns one row; a lane owns every 32nd pack of four floats in it.
// New since block.cu: the row is read once, 128 bits at a time, and stays in registers. Shuffles sum it: no barrier.
// WIDTH, the row's length, is a compile-time constant, because registers cannot be indexed at run time.
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"

constexpr int PACKS = (WIDTH + 127) / 128;

extern "C" __global__ void layernorm(Real* y, const float* x, const float* gain, const float* bias, int M,
                                     float epsilon) {
  let_next_kernel_start();
  size_t row = size_t(blockIdx.x) * WARPS + threadIdx.y;
  if (row >= M) {
    return;
  }
  x += row * WIDTH;
  y += row * WIDTH;
  int lane = threadIdx.x % 32;

  // Every load starts before the first sum, so the warp waits for memory once.
  Pack<4, float> values[PACKS] = {};
  Pack<4, float> gains[PACKS] = {};
  Pack<4, float> biases[PACKS] = {};
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    int c = 128 * p + 4 * lane;
    if (c < WIDTH) {
      gains[p] = load_pack<4>(gain + c);
      biases[p] = load_pack<4>(bias + c);
    }
  }
  wait_for_previous_kernel();  // which writes x
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    int c = 128 * p + 4 * lane;
    if (c < WIDTH) {
      values[p] = load_pack<4>(x + c);
    }
  }
  keep_loads_above();

  float sum = 0.0f;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    for (float value : values[p].at) {
      sum += value;
    }
  }
  float mean = warp_sum(sum) / WIDTH;

  float squares = 0.0f;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    for (float value : values[p].at) {
      squares += 128 * p + 4 * lane < WIDTH ? (value - mean) * (value - mean) : 0.0f;
    }
  }
  float scale = rsqrtf(warp_sum(squares) / WIDTH + epsilon);

#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    Pack<4, Real> result;
    for (int i = 0; i < 4; ++i) {
      result.at[i] = Real((values[p].at[i] - mean) * scale * gains[p].at[i] + biases[p].at[i]);
    }
    int c = 128 * p + 4 * lane;
    if (c < WIDTH) {
      store_pack(y + c, result);
    }
  }
}
