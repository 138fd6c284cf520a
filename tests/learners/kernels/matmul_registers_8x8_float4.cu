// Tiles of 128 x 128 x 8 loaded as float4s, with 8 x 8 outputs a thread and no edge cases.
// gpt2lab: matmul --precision float32
// gpt2lab: needs M % 128 == 0 and N % 128 == 0 and K % 8 == 0
// gpt2lab: launch matmul<<<(N / 128, M / 128), 256>>>

__device__ void scatter(float (*tile)[128], int k, int row, float4 v) {
  tile[k][row] = v.x;
  tile[k + 1][row] = v.y;
  tile[k + 2][row] = v.z;
  tile[k + 3][row] = v.w;
}

__global__ void __launch_bounds__(256) matmul(Out* y, const float* x, const float* w, const float* bias, int N, int K) {
  __shared__ __align__(16) float a[8][128], b[8][128];
  int tx = threadIdx.x % 16, ty = threadIdx.x / 16;
  int row = threadIdx.x / 2, part = threadIdx.x % 2 * 4;
  x += (blockIdx.y * 128 + row) * K + part;
  w += (blockIdx.x * 128 + row) * K + part;
  float sums[8][8] = {};
  for (int start = 0; start < K; start += 8) {
    scatter(a, part, row, *(const float4*)(x + start));
    scatter(b, part, row, *(const float4*)(w + start));
    __syncthreads();  // the tiles are whole
#pragma unroll
    for (int k = 0; k < 8; k++) {
      float left[8], right[8];
      for (int i = 0; i < 8; i++)
        left[i] = a[k][ty * 8 + i];
      for (int j = 0; j < 8; j++)
        right[j] = b[k][tx * 8 + j];
      for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++)
          sums[i][j] += left[i] * right[j];
    }
    __syncthreads();  // nobody still reads them
  }
#pragma unroll
  for (int i = 0; i < 8; i++) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
      int m = blockIdx.y * 128 + ty * 8 + i, n = blockIdx.x * 128 + tx * 8 + j;
      y[m * N + n] = sums[i][j] + bias[n];
    }
  }
}
