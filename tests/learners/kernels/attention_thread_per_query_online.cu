// A thread keeps its query and output in registers, and rescales them at every key.
// gpt2lab: attention --precision float32
// gpt2lab: needs window >= T and D <= 64
// gpt2lab: define HEAD_SIZE = D
// gpt2lab: launch attend<<<(ceil(T / 64), H, B), 64>>>

__global__ void attend(float* y, const float* qkv, int T, int H) {
  int t = blockIdx.x * blockDim.x + threadIdx.x, C = H * HEAD_SIZE;
  if (t >= T) return;
  const float* head = qkv + blockIdx.z * T * 3 * C + blockIdx.y * HEAD_SIZE;
  float query[HEAD_SIZE], out[HEAD_SIZE] = {}, largest = -INFINITY, sum = 0.0f;
#pragma unroll
  for (int d = 0; d < HEAD_SIZE; d++)
    query[d] = head[t * 3 * C + d] / sqrtf(HEAD_SIZE);
  for (int j = 0; j <= t; j++) {
    const float* key = head + j * 3 * C + C;
    float score = 0.0f;
#pragma unroll
    for (int d = 0; d < HEAD_SIZE; d++)
      score += query[d] * key[d];
    float next = fmaxf(largest, score), fade = expf(largest - next), weight = expf(score - next);
    sum = sum * fade + weight;
    largest = next;
#pragma unroll
    for (int d = 0; d < HEAD_SIZE; d++)
      out[d] = out[d] * fade + weight * key[C + d];
  }
#pragma unroll
  for (int d = 0; d < HEAD_SIZE; d++)
    y[(blockIdx.z * T + t) * C + blockIdx.y * HEAD_SIZE + d] = out[d] / sum;
}
