// Transposes w, and then sums straight into y, with a store for every product.
// gpt2lab: matmul --precision float32
// gpt2lab: scratch float transposed[K][N]
// gpt2lab: launch transpose<<<ceil(N * K / 256), 256>>>
// gpt2lab: launch matmul<<<(ceil(N / 128), M), 128>>>

__global__ void transpose(float* transposed, const float* w, int N, int K) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < N * K) transposed[i % K * N + i / K] = w[i];
}

__global__ void matmul(float* y, const float* x, const float* transposed, const float* bias, int N, int K) {
  int n = blockIdx.x * blockDim.x + threadIdx.x;
  int m = blockIdx.y;
  if (n >= N) return;
  y[m * N + n] = bias[n];
  for (int k = 0; k < K; k++)
    y[m * N + n] += x[m * K + k] * transposed[k * N + n];
}
