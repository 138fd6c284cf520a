// Tiles of 4 x 4: half a warp a block, and two barriers for every four products.
// gpt2lab: matmul --precision float32
// gpt2lab: set TILE = 4
// gpt2lab: launch matmul<<<(ceil(N / TILE), ceil(M / TILE)), (TILE, TILE)>>>

__global__ void matmul(Out* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  __shared__ float a[TILE][TILE], b[TILE][TILE];
  int tx = threadIdx.x, ty = threadIdx.y;
  int m = blockIdx.y * TILE + ty, n = blockIdx.x * TILE + tx;
  float sum = 0.0f;
  for (int tile = 0; tile < (K + TILE - 1) / TILE; tile++) {
    int ka = tile * TILE + tx, kb = tile * TILE + ty;
    a[ty][tx] = m < M && ka < K ? x[m * K + ka] : 0.0f;
    b[ty][tx] = n < N && kb < K ? w[n * K + kb] : 0.0f;
    __syncthreads();  // the tiles are whole
    for (int k = 0; k < TILE; k++)
      sum += a[ty][k] * b[k][tx];
    __syncthreads();  // nobody still reads them
  }
  if (m < M && n < N) y[m * N + n] = sum + bias[n];
}
