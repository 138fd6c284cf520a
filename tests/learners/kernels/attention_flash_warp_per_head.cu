// Flash attention with one warp for a whole head, and unpadded tiles that conflict in the banks.
// gpt2lab: attention
// gpt2lab: needs window >= T and D <= 64
// gpt2lab: define HEAD_SIZE = D
// gpt2lab: launch attend<<<(H, B), 32>>>
#include <cuda_fp16.h>

__global__ void attend(half* y, const half* qkv, int T, int H) {
  __shared__ half queries[32][HEAD_SIZE], keys[32][HEAD_SIZE], values[32][HEAD_SIZE];
  __shared__ float scores[32][32];
  int lane = threadIdx.x, C = H * HEAD_SIZE;
  const half* head = qkv + blockIdx.y * T * 3 * C + blockIdx.x * HEAD_SIZE;
  for (int top = 0; top < T; top += 32) {
    int t = min(top + lane, T - 1);
    float out[HEAD_SIZE] = {}, largest = -INFINITY, sum = 0.0f;
    for (int d = 0; d < HEAD_SIZE; d++)
      queries[lane][d] = head[t * 3 * C + d];
    for (int start = 0; start <= top; start += 32) {
      const half* key = head + min(start + lane, T - 1) * 3 * C + C;
      for (int d = 0; d < HEAD_SIZE; d++) {
        keys[lane][d] = key[d];
        values[lane][d] = key[C + d];
      }
      __syncthreads();  // the tiles are whole
      int seen = min(32, t - start + 1);
      float before = largest;
      for (int j = 0; j < seen; j++) {
        float dot = 0.0f;
        for (int d = 0; d < HEAD_SIZE; d++)
          dot += __half2float(queries[lane][d]) * __half2float(keys[j][d]);
        scores[lane][j] = dot * rsqrtf(HEAD_SIZE);
        largest = fmaxf(largest, scores[lane][j]);
      }
      float fade = __expf(before - largest);
      sum *= fade;
      for (int d = 0; d < HEAD_SIZE; d++)
        out[d] *= fade;
      for (int j = 0; j < seen; j++) {
        float weight = __expf(scores[lane][j] - largest);
        sum += weight;
        for (int d = 0; d < HEAD_SIZE; d++)
          out[d] += weight * __half2float(values[j][d]);
      }
      __syncthreads();  // nobody still reads them
    }
    if (top + lane < T)
      for (int d = 0; d < HEAD_SIZE; d++)
        y[(blockIdx.y * T + t) * C + blockIdx.x * HEAD_SIZE + d] = out[d] / sum;
  }
}
