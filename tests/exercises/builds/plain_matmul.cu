// gpt2lab: launch matmul<<<ceil(M * N / 256), 256>>>
__global__ void matmul(float* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  int output = blockIdx.x * 256 + threadIdx.x;
  if (output < M * N) {
    const float* row = x + output / N * K;
    const float* column = w + output % N * K;
    float sum = bias[output % N];
    for (int k = 0; k < K; ++k) {
      sum += row[k] * column[k];
    }
    y[output] = sum;
  }
}
