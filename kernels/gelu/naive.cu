// A thread owns one element. GPT-2 was trained with GELU's tanh form, and some other models with the exact one.
#include "common/basics.cuh"

extern "C" __global__ void gelu(Real* y, const Real* x, size_t N) {
  size_t index = thread_in_grid();
  if (index < N) {
    float value = float(x[index]);
#if EXACT_GELU
    y[index] = Real(0.5f * value * (1.0f + erff(0.7071067812f * value)));
#else
    float u = 0.7978845608f * (value + 0.044715f * value * value * value);
    y[index] = Real(0.5f * value * (1.0f + tanhf(u)));
#endif
  }
}
