// A block multiplies one pair of 32 x 32 tiles, and adds the product to y with atomics.
// gpt2lab: matmul --precision float32
// gpt2lab: launch fill<<<ceil(M * N / 256), 256>>>
// gpt2lab: launch multiply<<<(ceil(N / 32), ceil(M / 32), ceil(K / 32)), (32, 8)>>>

__global__ void fill(float* y, const float* bias, int M, int N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < M * N) y[i] = bias[i % N];
}

__global__ void multiply(float* y, const float* x, const float* w, int M, int N, int K) {
  __shared__ float a[32][33], b[32][33];
  int tx = threadIdx.x, top = blockIdx.y * 32, left = blockIdx.x * 32, k = blockIdx.z * 32 + tx;
  for (int r = threadIdx.y; r < 32; r += 8) {
    a[r][tx] = top + r < M && k < K ? x[(top + r) * K + k] : 0.0f;
    b[r][tx] = left + r < N && k < K ? w[(left + r) * K + k] : 0.0f;
  }
  __syncthreads();  // the tiles are whole
  for (int r = threadIdx.y; r < 32; r += 8) {
    float sum = 0.0f;
    for (int i = 0; i < 32; i++)
      sum += a[r][i] * b[tx][i];
    if (top + r < M && left + tx < N) atomicAdd(&y[(top + r) * N + left + tx], sum);
  }
}
