// gpt2lab: matmul
// gpt2lab: set SPLITS = 2, 4
// gpt2lab: set TILE = 16, 32
// gpt2lab: fuses residual
// gpt2lab: scratch float partials[SPLITS][M][N]
// gpt2lab: launch multiply<<<(ceil(N / TILE), ceil(M / TILE), SPLITS), (TILE, TILE)>>>
// gpt2lab: launch add_up<<<ceil(M * N / 256), 256>>>(y, partials, bias, M * N, N)
// A block sums one share of K for one tile. A second launch adds the shares up.
#include <cuda_fp16.h>

template <typename Element, int TILE>
__global__ void multiply(float* partials, const Element* x, const Element* w, int K, int M, int N) {
  __shared__ float x_tile[TILE][TILE + 1];
  __shared__ float w_tile[TILE][TILE + 1];
  size_t m = blockIdx.y * TILE + threadIdx.y;
  size_t n = blockIdx.x * TILE;
  float sum = 0.0f;
  for (int k = blockIdx.z * TILE + threadIdx.x; k - int(threadIdx.x) < K; k += SPLITS * TILE) {
    x_tile[threadIdx.y][threadIdx.x] = m < M && k < K ? float(x[m * K + k]) : 0.0f;
    w_tile[threadIdx.y][threadIdx.x] = n + threadIdx.y < N && k < K ? float(w[(n + threadIdx.y) * K + k]) : 0.0f;
    __syncthreads();  // both tiles are whole before anyone reads them
    for (int i = 0; i < TILE; ++i) {
      sum += x_tile[threadIdx.y][i] * w_tile[threadIdx.x][i];
    }
    __syncthreads();  // they have been read before they are overwritten
  }
  if (m < M && n + threadIdx.x < N) {
    partials[(blockIdx.z * M + m) * N + n + threadIdx.x] = sum;
  }
}

__global__ void add_up(Out* y, const float* partials, const float* bias, size_t count, int N) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) {
    float sum = bias[i % N] + (EPILOGUE == 2 ? float(y[i]) : 0.0f);
    for (int split = 0; split < SPLITS; ++split) {
      sum += partials[split * count + i];
    }
    y[i] = Out(sum);
  }
}
