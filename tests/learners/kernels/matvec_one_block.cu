// One block keeps x in shared memory, and its warps take the rows of w in turn.
// gpt2lab: matvec --precision float32
// gpt2lab: launch matvec<<<M, 512, 4 * K>>>

__global__ void matvec(Out* y, const float* x, const float* w, const float* bias, int N, int K) {
  extern __shared__ float vector[];
  for (int k = threadIdx.x; k < K; k += blockDim.x)
    vector[k] = x[blockIdx.x * K + k];
  __syncthreads();  // x is whole
  int lane = threadIdx.x % 32;
  for (int n = threadIdx.x / 32; n < N; n += blockDim.x / 32) {
    float sum = 0.0f;
    for (int k = lane; k < K; k += 32)
      sum += vector[k] * w[n * K + k];
    for (int mask = 16; mask > 0; mask /= 2)
      sum += __shfl_xor_sync(0xffffffff, sum, mask);
    if (lane == 0) y[blockIdx.x * N + n] = sum + bias[n];
  }
}
