// A thread owns one output, with threadIdx.x on the column, so a warp reads 32 rows of w.
// gpt2lab: matmul --precision float32
// gpt2lab: launch matmul<<<(ceil(N / 32), ceil(M / 32)), (32, 32)>>>

__global__ void matmul(Out* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  int n = blockIdx.x * blockDim.x + threadIdx.x;
  int m = blockIdx.y * blockDim.y + threadIdx.y;
  if (m < M && n < N) {
    float sum = 0.0f;
    for (int k = 0; k < K; k++)
      sum += x[m * K + k] * w[n * K + k];
    y[m * N + n] = sum + bias[n];
  }
}
