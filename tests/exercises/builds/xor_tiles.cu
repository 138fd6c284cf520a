// gpt2lab: launch matmul<<<(ceil(N / 32), ceil(M / 32)), (32, 32)>>>
__global__ void matmul(float* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  __shared__ float tiles[2][32 * 32];
  int lane = threadIdx.x, warp = threadIdx.y;
  int m = blockIdx.y * 32 + warp, w_row = blockIdx.x * 32 + warp, n = blockIdx.x * 32 + lane;
  float sum = 0.0f;
  for (int k = lane; k - lane < K; k += 32) {
    tiles[0][32 * warp + lane] = m < M && k < K ? x[m * K + k] : 0.0f;
    tiles[1][32 * warp + (lane ^ warp)] = w_row < N && k < K ? w[w_row * K + k] : 0.0f;
    __syncthreads();
    for (int i = 0; i < 32; ++i) {
      sum += tiles[0][32 * warp + i] * tiles[1][32 * lane + (i ^ lane)];
    }
    __syncthreads();
  }
  if (m < M && n < N) {
    y[m * N + n] = sum + bias[n];
  }
}
