// A three-dimensional grid gives each head of each token a block of D threads.
// gpt2lab: store_kv
// gpt2lab: needs D <= 1024
// gpt2lab: launch store<<<(T, H, B), D>>>
#include <cuda_fp16.h>

__global__ void store(half* keys, half* values, const half* qkv, int T, int S, int H, int D) {
  int t = blockIdx.x, h = blockIdx.y, b = blockIdx.z, d = threadIdx.x;
  const half* token = qkv + (size_t)(b * T + t) * 3 * H * D;
  size_t slot = ((size_t)(b * H + h) * S + t) * D + d;
  keys[slot] = token[(H + h) * D + d];
  values[slot] = token[(2 * H + h) * D + d];
}
