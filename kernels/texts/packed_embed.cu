// A block owns one token of texts that lie end to end, so each token comes with its position in its own text.
#include "common/basics.cuh"

extern "C" __global__ void packed_embed(float* x, const int* tokens, const int* positions, const Real* wte,
                                        const float* wpe, int C) {
  size_t row = blockIdx.x;
  size_t token = tokens[row];
  size_t position = positions[row];
  for (int c = threadIdx.x; c < C; c += THREADS) {
    x[row * C + c] = float(wte[token * C + c]) + wpe[position * C + c];
  }
}
