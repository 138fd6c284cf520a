// A thread owns one key's element in qkv, which is M x 3C. It runs only in a layer whose keys could overflow.
#include "common/overflow.cuh"

extern "C" __global__ void guard_keys(half* qkv, int M, int C) {
  size_t index = thread_in_grid();
  if (index < size_t(M) * C) {
    half& key = qkv[(index / C * 3 + 1) * C + index % C];
    key = half(overflow_as_nan(float(key)));
  }
}
