// A thread copies its row of x into a private array, and multiplies it with 64 rows of w.
// gpt2lab: matmul --precision float32
// gpt2lab: needs K <= 1024
// gpt2lab: launch matmul<<<(ceil(M / 128), ceil(N / 64)), 128>>>

__global__ void matmul(Out* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  int m = blockIdx.x * blockDim.x + threadIdx.x;
  if (m >= M) return;
  float row[1024];
  for (int k = 0; k < K; k++)
    row[k] = x[m * K + k];
  int last = min(N, (int)(blockIdx.y + 1) * 64);
  for (int n = blockIdx.y * 64; n < last; n++) {
    float sum = bias[n];
    for (int k = 0; k < K; k++)
      sum += row[k] * w[n * K + k];
    y[m * N + n] = sum;
  }
}
