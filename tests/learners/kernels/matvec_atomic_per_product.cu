// A thread makes one product, and adds it to its output with a global atomic.
// gpt2lab: matvec --precision float32
// gpt2lab: launch fill<<<(ceil(N / 256), M), 256>>>
// gpt2lab: launch multiply<<<(ceil(N * K / 256), M), 256>>>

__global__ void fill(float* y, const float* bias, int N) {
  int n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n < N) y[blockIdx.y * N + n] = bias[n];
}

__global__ void multiply(float* y, const float* x, const float* w, int N, int K) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, m = blockIdx.y;
  if (i < N * K) atomicAdd(&y[m * N + i / K], w[i] * x[m * K + i % K]);
}
