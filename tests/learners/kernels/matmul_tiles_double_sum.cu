// Padded tiles of 16 x 16 floats, and a sum in double, so every operand is converted.
// gpt2lab: matmul --precision float32
// gpt2lab: launch matmul<<<(ceil(N / 16), ceil(M / 16)), (16, 16)>>>

__global__ void matmul(Out* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  __shared__ float a[16][17], b[16][17];
  int tx = threadIdx.x, ty = threadIdx.y;
  int m = blockIdx.y * 16 + ty, n = blockIdx.x * 16 + tx, w_row = blockIdx.x * 16 + ty;
  double sum = 0.0;
  for (int k = tx; k - tx < K; k += 16) {
    a[ty][tx] = m < M && k < K ? x[m * K + k] : 0.0f;
    b[ty][tx] = w_row < N && k < K ? w[w_row * K + k] : 0.0f;
    __syncthreads();  // the tiles are whole
    for (int i = 0; i < 16; i++)
      sum += (double)a[ty][i] * (double)b[tx][i];
    __syncthreads();  // nobody still reads them
  }
  if (m < M && n < N) y[m * N + n] = (float)(sum + bias[n]);
}
