// A thread copies the whole row of its token.
// gpt2lab: embed
// gpt2lab: launch embed<<<ceil(B * T / 64), 64>>>
#include <cuda_fp16.h>

__global__ void embed(float* x, const int* tokens, const int* starts, const half* wte, const float* wpe, int B, int T,
                      int S, int C) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= B * T) return;
  int b = row / T;
  int position = starts[b] + row % T;
  int token = tokens[b * S + position];
  for (int c = 0; c < C; c++) {
    x[row * C + c] = __half2float(wte[token * C + c]) + wpe[position * C + c];
  }
}
