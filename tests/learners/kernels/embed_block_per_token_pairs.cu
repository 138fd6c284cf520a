// A block owns a token: one thread looks it up, and all copy its row in pairs.
// gpt2lab: embed
// gpt2lab: needs C % 2 == 0
// gpt2lab: launch embed<<<(T, B), 128>>>
#include <cuda_fp16.h>

__global__ void embed(float* x, const int* tokens, const int* starts, const half* wte, const float* wpe, int T, int S,
                      int C) {
  __shared__ int position, token;
  if (threadIdx.x == 0) {
    position = starts[blockIdx.y] + blockIdx.x;
    token = tokens[blockIdx.y * S + position];
  }
  __syncthreads();  // the token is known
  const half2* word = (const half2*)(wte + (size_t)token * C);
  const float2* place = (const float2*)(wpe + (size_t)position * C);
  float2* out = (float2*)(x + (size_t)(blockIdx.y * T + blockIdx.x) * C);
  for (int c = threadIdx.x; c < C / 2; c += blockDim.x) {
    float2 a = __half22float2(word[c]);
    float2 b = place[c];
    out[c] = make_float2(a.x + b.x, a.y + b.y);
  }
}
