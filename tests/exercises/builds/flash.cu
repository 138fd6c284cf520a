// gpt2lab: define HEAD_SIZE = D
// gpt2lab: launch attention<<<(ceil(T / 64), H, B), 64>>>
__global__ void attention(float* y, const float* qkv, int T, int H, int window, int sinks) {
  constexpr int D = HEAD_SIZE;
  __shared__ __align__(16) float keys[32][D], values[32][D];
  int C = H * D, first_query = blockIdx.x * 64, query = first_query + threadIdx.x;
  qkv += size_t(blockIdx.z) * T * 3 * C + blockIdx.y * D;
  float q[D], out[D] = {}, top = -1e30f, sum = 0.0f;
#pragma unroll
  for (int d = 0; d < D; ++d) {
    q[d] = qkv[min(query, T - 1) * 3 * C + d] * rsqrtf(D);
  }
  for (int first = 0; first < min(T, first_query + 64); first += 32) {
    if (first >= sinks && first + 31 < first_query - window) {
      first = (first_query - window) / 32 * 32;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 32 * D; i += 64) {
      const float* token = qkv + min(first + i / D, T - 1) * 3 * C + i % D;
      keys[i / D][i % D] = token[C];
      values[i / D][i % D] = token[2 * C];
    }
    __syncthreads();
    for (int j = 0; j < min(32, T - first); ++j) {
      int key = first + j;
      if (key <= query && (key >= query - window || key < sinks)) {
        float score = 0.0f;
#pragma unroll
        for (int d = 0; d < D; ++d) {
          score += q[d] * keys[j][d];
        }
        float higher = fmaxf(top, score), kept = expf(top - higher), weight = expf(score - higher);
        top = higher;
        sum = sum * kept + weight;
#pragma unroll
        for (int d = 0; d < D; ++d) {
          out[d] = out[d] * kept + weight * values[j][d];
        }
      }
    }
  }
  if (query < T) {
#pragma unroll
    for (int d = 0; d < D; ++d) {
      y[(size_t(blockIdx.z) * T + query) * C + blockIdx.y * D + d] = out[d] / sum;
    }
  }
}
