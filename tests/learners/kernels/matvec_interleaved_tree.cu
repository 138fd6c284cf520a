// A block of 1,024 owns one output, and reduces with the modulo test that splits every warp.
// gpt2lab: matvec --precision float32
// gpt2lab: launch matvec<<<(N, M), 1024>>>

__global__ void matvec(Out* y, const float* x, const float* w, const float* bias, int N, int K) {
  __shared__ float partial[1024];
  int n = blockIdx.x, m = blockIdx.y, t = threadIdx.x;
  partial[t] = 0.0f;
  for (int k = t; k < K; k += blockDim.x)
    partial[t] += x[m * K + k] * w[n * K + k];
  for (int stride = 1; stride < blockDim.x; stride *= 2) {
    __syncthreads();  // the last level is written
    if (t % (2 * stride) == 0) partial[t] += partial[t + stride];
  }
  if (t == 0) y[m * N + n] = partial[0] + bias[n];
}
