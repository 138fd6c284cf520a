// Append, score, softmax and mix are a launch each, and a single thread does a head's softmax.
// gpt2lab: decode_attention
// gpt2lab: needs T == 1 and window >= S and D <= 1024
// gpt2lab: scratch float scores[B * H][S]
// gpt2lab: launch append<<<B * H, D>>>
// gpt2lab: launch score<<<(B * H, ceil(S / 64)), 64>>>
// gpt2lab: launch normalize<<<B * H, 1>>>
// gpt2lab: launch mix<<<B * H, D>>>
#include <cuda_fp16.h>

__global__ void append(half* keys, half* values, const half* qkv, const int* starts, int S, int H, int D) {
  int b = blockIdx.x / H, h = blockIdx.x % H;
  size_t slot = ((size_t)blockIdx.x * S + starts[b]) * D + threadIdx.x;
  keys[slot] = qkv[((b * 3 + 1) * H + h) * D + threadIdx.x];
  values[slot] = qkv[((b * 3 + 2) * H + h) * D + threadIdx.x];
}

__global__ void score(float* scores, const half* keys, const half* qkv, const int* starts, int S, int H, int D) {
  int b = blockIdx.x / H, h = blockIdx.x % H, j = blockIdx.y * blockDim.x + threadIdx.x;
  if (j > starts[b]) return;
  const half* key = keys + ((size_t)blockIdx.x * S + j) * D;
  float dot = 0.0f;
  for (int d = 0; d < D; d++)
    dot += __half2float(qkv[(b * 3 * H + h) * D + d]) * __half2float(key[d]);
  scores[blockIdx.x * S + j] = dot / sqrtf(D);
}

__global__ void normalize(float* scores, const int* starts, int S, int H) {
  float* row = scores + blockIdx.x * S;
  int p = starts[blockIdx.x / H];
  float largest = -INFINITY, sum = 0.0f;
  for (int j = 0; j <= p; j++)
    largest = fmaxf(largest, row[j]);
  for (int j = 0; j <= p; j++)
    sum += expf(row[j] - largest);
  for (int j = 0; j <= p; j++)
    row[j] = expf(row[j] - largest) / sum;
}

__global__ void mix(half* y, const float* scores, const half* values, const int* starts, int S, int H, int D) {
  const half* column = values + (size_t)blockIdx.x * S * D + threadIdx.x;
  float mixed = 0.0f;
  for (int j = 0; j <= starts[blockIdx.x / H]; j++)
    mixed += scores[blockIdx.x * S + j] * __half2float(column[j * D]);
  y[blockIdx.x * D + threadIdx.x] = mixed;
}
