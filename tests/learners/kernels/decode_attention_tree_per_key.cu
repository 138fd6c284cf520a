// A thread owns a dimension, and the block reduces every key's score in a tree of barriers.
// gpt2lab: decode_attention --precision float32
// gpt2lab: needs T == 1 and window >= S and D in (16, 32, 64, 128)
// gpt2lab: launch attend<<<(H, B), D, 4 * D>>>

__global__ void attend(float* y, float* keys, float* values, const float* qkv, const int* starts, int S, int H, int D) {
  extern __shared__ float partial[];
  int h = blockIdx.x, b = blockIdx.y, d = threadIdx.x, p = starts[b];
  size_t mine = (size_t)(b * H + h) * S * D + d;
  float query = qkv[(b * 3 * H + h) * D + d] / sqrtf(D);
  keys[mine + p * D] = qkv[((b * 3 + 1) * H + h) * D + d];
  values[mine + p * D] = qkv[((b * 3 + 2) * H + h) * D + d];
  float out = 0.0f, largest = -INFINITY, sum = 0.0f;
  for (int j = 0; j <= p; j++) {
    partial[d] = query * keys[mine + j * D];
    __syncthreads();  // the products are written
    for (int stride = D / 2; stride > 0; stride /= 2) {
      if (d < stride) partial[d] += partial[d + stride];
      __syncthreads();  // this level is written
    }
    float next = fmaxf(largest, partial[0]), fade = expf(largest - next), weight = expf(partial[0] - next);
    out = out * fade + weight * values[mine + j * D];
    sum = sum * fade + weight;
    largest = next;
    __syncthreads();  // nobody still reads the score
  }
  y[(b * H + h) * D + d] = out / sum;
}
