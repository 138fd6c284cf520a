// A thread owns one row, and walks it three times. Adjacent threads are a whole row apart in memory.
#include "common/basics.cuh"

extern "C" __global__ void layernorm(Real* y, const float* x, const float* gain, const float* bias, int M, int C,
                                     float epsilon) {
  size_t row = thread_in_grid();
  if (row >= M) {
    return;
  }
  x += row * C;
  y += row * C;

  float sum = 0.0f;
  for (int c = 0; c < C; ++c) {
    sum += x[c];
  }
  float mean = sum / C;

  float squares = 0.0f;
  float missed = 0.0f;  // one long sum of large values rounds off the mean's last digits, and this finds them again
  for (int c = 0; c < C; ++c) {
    squares += (x[c] - mean) * (x[c] - mean);
    missed += x[c] - mean;
  }
  mean += missed / C;
  float scale = rsqrtf(squares / C + epsilon);

  for (int c = 0; c < C; ++c) {
    y[c] = Real((x[c] - mean) * scale * gain[c] + bias[c]);
  }
}
