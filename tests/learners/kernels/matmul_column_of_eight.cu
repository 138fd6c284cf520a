// Tiles of 64 x 64 x 8, where a thread keeps a column of eight outputs in registers.
// gpt2lab: matmul --precision float32
// gpt2lab: launch matmul<<<(ceil(N / 64), ceil(M / 64)), 512>>>

__global__ void matmul(Out* y, const float* x, const float* w, const float* bias, int M, int N, int K) {
  __shared__ float a[64][8], b[8][64];
  int column = threadIdx.x % 64, group = threadIdx.x / 64;
  int load_row = threadIdx.x / 8, load_k = threadIdx.x % 8;
  int top = blockIdx.y * 64, left = blockIdx.x * 64;
  float sums[8] = {};
  for (int start = 0; start < K; start += 8) {
    int k = start + load_k;
    a[load_row][load_k] = top + load_row < M && k < K ? x[(top + load_row) * K + k] : 0.0f;
    b[load_k][load_row] = left + load_row < N && k < K ? w[(left + load_row) * K + k] : 0.0f;
    __syncthreads();  // the tiles are whole
    for (int j = 0; j < 8; j++) {
      float weight = b[j][column];
      for (int i = 0; i < 8; i++)
        sums[i] += a[group * 8 + i][j] * weight;
    }
    __syncthreads();  // nobody still reads them
  }
  for (int i = 0; i < 8; i++) {
    int m = top + group * 8 + i, n = left + column;
    if (m < M && n < N) y[m * N + n] = sums[i] + bias[n];
  }
}
