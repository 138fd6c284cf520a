// GELU: GPT-2's tanh form, on the special function units. EXACT_GELU is set for a model that has the exact form.
#pragma once
#include "common/basics.cuh"

__device__ inline float fast_gelu(float x) {
#if EXACT_GELU
  return 0.5f * x * (1.0f + erff(0.7071067812f * x));
#else
  float u = x * (0.7978845608f + 0.7978845608f * 0.044715f * x * x);
  if (sizeof(Real) == 2) {  // the hardware's tanh is one instruction, and has as many right digits as a half holds
    asm("tanh.approx.f32 %0, %0;" : "+f"(u));
    return 0.5f * x + 0.5f * x * u;
  }
  return __fdividef(x, 1.0f + __expf(-2.0f * u));  // 0.5 (1 + tanh(u)) is 1 / (1 + exp(-2u))
#endif
}
