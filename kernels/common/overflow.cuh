// An overflow must show in the logits, and a row of such logits must not move on. See docs/limits.md.
#pragma once
#include "common/basics.cuh"

// A comparison passes over NaN, and so does fmaxf. As infinity it becomes its row's maximum, where one test finds it.
__device__ inline float nan_as_infinity(float logit) {
  return fminf(logit, -MINUS_INFINITY);
}

// An infinite key can score minus infinity, which a softmax takes for a masked key. It takes no NaN for one.
__device__ inline float overflow_as_nan(float key) {
  return fabsf(key) < 65520.0f ? key : __int_as_float(0x7fffffff);  // from 65,520 on, a half rounds to infinity
}
