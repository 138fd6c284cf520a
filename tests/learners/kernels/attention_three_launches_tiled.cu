// Scores, softmax and mixing are a launch each, with 16 x 16 tiles and no causal skipping.
// gpt2lab: attention --precision float32
// gpt2lab: needs window >= T and D % 16 == 0
// gpt2lab: scratch float scores[B * H][T][T]
// gpt2lab: launch score<<<(ceil(T / 16), ceil(T / 16), B * H), (16, 16)>>>
// gpt2lab: launch normalize<<<B * H * T, 32>>>
// gpt2lab: launch mix<<<(D / 16, ceil(T / 16), B * H), (16, 16)>>>

__global__ void score(float* scores, const float* qkv, int T, int H, int D) {
  __shared__ float queries[16][17], keys[16][17];
  int tx = threadIdx.x, ty = threadIdx.y, t = blockIdx.y * 16 + ty, j = blockIdx.x * 16 + tx, C = H * D;
  const float* head = qkv + blockIdx.z / H * T * 3 * C + blockIdx.z % H * D;
  float dot = 0.0f;
  for (int d = tx; d < D; d += 16) {
    queries[ty][tx] = head[min(t, T - 1) * 3 * C + d];
    keys[ty][tx] = head[min(j - tx + ty, T - 1) * 3 * C + C + d];
    __syncthreads();  // the tiles are whole
    for (int i = 0; i < 16; i++)
      dot += queries[ty][i] * keys[tx][i];
    __syncthreads();  // nobody still reads them
  }
  if (t < T && j < T) scores[((size_t)blockIdx.z * T + t) * T + j] = j <= t ? dot / sqrtf(D) : -INFINITY;
}

__global__ void normalize(float* scores, int T) {
  float* row = scores + (size_t)blockIdx.x * T;
  float largest = -INFINITY, sum = 0.0f;
  for (int j = threadIdx.x; j < T; j += 32)
    largest = fmaxf(largest, row[j]);
  for (int mask = 16; mask > 0; mask /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, mask));
  for (int j = threadIdx.x; j < T; j += 32)
    sum += row[j] = expf(row[j] - largest);
  for (int mask = 16; mask > 0; mask /= 2)
    sum += __shfl_xor_sync(~0u, sum, mask);
  for (int j = threadIdx.x; j < T; j += 32)
    row[j] /= sum;
}

__global__ void mix(float* y, const float* scores, const float* qkv, int T, int H, int D) {
  __shared__ float weights[16][16], values[16][16];
  int tx = threadIdx.x, ty = threadIdx.y, t = blockIdx.y * 16 + ty, C = H * D;
  int b = blockIdx.z / H, c = blockIdx.z % H * D + blockIdx.x * 16 + tx;
  float mixed = 0.0f;
  for (int start = 0; start < T; start += 16) {
    weights[ty][tx] = t < T && start + tx < T ? scores[((size_t)blockIdx.z * T + t) * T + start + tx] : 0.0f;
    values[ty][tx] = start + ty < T ? qkv[(b * T + start + ty) * 3 * C + 2 * C + c] : 0.0f;
    __syncthreads();  // the tiles are whole
    for (int i = 0; i < 16; i++)
      mixed += weights[ty][i] * values[i][tx];
    __syncthreads();  // nobody still reads them
  }
  if (t < T) y[(b * T + t) * C + c] = mixed;
}
