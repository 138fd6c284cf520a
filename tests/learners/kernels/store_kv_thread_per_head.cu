// A thread copies one head of one token, a half at a time.
// gpt2lab: store_kv
// gpt2lab: launch store<<<ceil(B * T * H / 128), 128>>>
#include <cuda_fp16.h>

__global__ void store(half* keys, half* values, const half* qkv, int B, int T, int S, int H, int D) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= B * T * H) return;
  int h = i % H, t = i / H % T, b = i / (H * T);
  for (int d = 0; d < D; d++) {
    keys[((b * H + h) * S + t) * D + d] = qkv[((b * T + t) * 3 + 1) * H * D + h * D + d];
    values[((b * H + h) * S + t) * D + d] = qkv[((b * T + t) * 3 + 2) * H * D + h * D + d];
  }
}
