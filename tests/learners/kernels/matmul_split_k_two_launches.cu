// Four slices of K are multiplied into scratch, 4 x 4 outputs a thread, and then added up.
// gpt2lab: matmul
// gpt2lab: set SPLITS = 4
// gpt2lab: scratch float partials[SPLITS][M][N]
// gpt2lab: launch multiply<<<(ceil(N / 64), ceil(M / 64), SPLITS), (16, 16)>>>
// gpt2lab: launch add_up<<<ceil(M * N / 256), 256>>>
#include <cuda_fp16.h>

__global__ void multiply(float* partials, const half* x, const half* w, int M, int N, int K) {
  __shared__ float a[64][17], b[64][17];
  int tx = threadIdx.x, ty = threadIdx.y, top = blockIdx.y * 64, left = blockIdx.x * 64;
  float sums[4][4] = {};
  for (int start = blockIdx.z * 16; start < K; start += SPLITS * 16) {
    for (int r = ty; r < 64; r += 16) {
      a[r][tx] = top + r < M && start + tx < K ? __half2float(x[(top + r) * K + start + tx]) : 0.0f;
      b[r][tx] = left + r < N && start + tx < K ? __half2float(w[(left + r) * K + start + tx]) : 0.0f;
    }
    __syncthreads();  // the tiles are whole
    for (int k = 0; k < 16; k++)
      for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++)
          sums[i][j] += a[ty + 16 * i][k] * b[tx + 16 * j][k];
    __syncthreads();  // nobody still reads them
  }
  for (int i = 0; i < 4; i++) {
    for (int j = 0; j < 4; j++) {
      int m = top + ty + 16 * i, n = left + tx + 16 * j;
      if (m < M && n < N) partials[((size_t)blockIdx.z * M + m) * N + n] = sums[i][j];
    }
  }
}

__global__ void add_up(Out* y, const float* partials, const float* bias, int M, int N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= M * N) return;
  float sum = bias[i % N];
  for (int split = 0; split < SPLITS; split++)
    sum += partials[(size_t)split * M * N + i];
  y[i] = sum;
}
