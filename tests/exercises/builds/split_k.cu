// gpt2lab: scratch float partials[8][M][N]
// gpt2lab: scratch zeroed unsigned arrivals[ceil(N / 16) * ceil(M / 16)]
// gpt2lab: launch matmul<<<(ceil(N / 16), ceil(M / 16), 8), (16, 16)>>>
__global__ void matmul(float* y, volatile float* partials, unsigned* arrivals, const float* x, const float* w,
                       const float* bias, int M, int N, int K) {
  __shared__ float x_tile[16][17], w_tile[16][17];
  int m = blockIdx.y * 16 + threadIdx.y, w_row = blockIdx.x * 16 + threadIdx.y, n = blockIdx.x * 16 + threadIdx.x;
  float sum = 0.0f;
  for (int first = 16 * blockIdx.z; first < K; first += 128) {
    int k = first + threadIdx.x;
    x_tile[threadIdx.y][threadIdx.x] = m < M && k < K ? x[m * K + k] : 0.0f;
    w_tile[threadIdx.y][threadIdx.x] = w_row < N && k < K ? w[w_row * K + k] : 0.0f;
    __syncthreads();
    for (int i = 0; i < 16; ++i) {
      sum += x_tile[threadIdx.y][i] * w_tile[threadIdx.x][i];
    }
    __syncthreads();
  }
  bool exists = m < M && n < N;
  if (exists) {
    partials[(blockIdx.z * M + m) * N + n] = sum;
  }
  __threadfence();
  __syncthreads();
  bool is_first = threadIdx.x == 0 && threadIdx.y == 0;
  if (__syncthreads_or(is_first && atomicInc(&arrivals[blockIdx.y * gridDim.x + blockIdx.x], 7) == 7) && exists) {
    __threadfence();
    sum = bias[n];
    for (int split = 0; split < 8; ++split) {
      sum += partials[(split * M + m) * N + n];
    }
    y[m * N + n] = sum;
  }
}
