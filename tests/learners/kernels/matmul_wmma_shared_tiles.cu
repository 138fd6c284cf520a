// Four warps share unpadded 64 x 32 tiles, and each keeps 2 x 2 wmma fragments.
// gpt2lab: matmul
// gpt2lab: needs M % 64 == 0 and N % 64 == 0 and K % 32 == 0
// gpt2lab: launch matmul<<<(N / 64, M / 64), 128>>>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  __shared__ __align__(32) half x_tile[64][32], w_tile[64][32];
  __shared__ __align__(32) float y_tile[64][64];
  int top = blockIdx.y * 64, left = blockIdx.x * 64;
  int warp_row = threadIdx.x / 64 * 32, warp_column = threadIdx.x / 32 % 2 * 32;
  fragment<accumulator, 16, 16, 16, float> sums[2][2];
  for (int i = 0; i < 4; i++)
    fill_fragment(sums[i / 2][i % 2], 0.0f);
  for (int start = 0; start < K; start += 32) {
    for (int i = threadIdx.x; i < 64 * 4; i += 128) {
      int r = i / 4, k = i % 4 * 8;
      *(int4*)&x_tile[r][k] = *(const int4*)&x[(top + r) * K + start + k];
      *(int4*)&w_tile[r][k] = *(const int4*)&w[(left + r) * K + start + k];
    }
    __syncthreads();  // the tiles are whole
    for (int k = 0; k < 32; k += 16) {
      fragment<matrix_a, 16, 16, 16, half, row_major> a[2];
      fragment<matrix_b, 16, 16, 16, half, col_major> b[2];
      for (int i = 0; i < 2; i++) {
        load_matrix_sync(a[i], &x_tile[warp_row + 16 * i][k], 32);
        load_matrix_sync(b[i], &w_tile[warp_column + 16 * i][k], 32);
      }
      for (int i = 0; i < 2; i++)
        for (int j = 0; j < 2; j++)
          mma_sync(sums[i][j], a[i], b[j], sums[i][j]);
    }
    __syncthreads();  // nobody still reads them
  }
  for (int i = 0; i < 2; i++)
    for (int j = 0; j < 2; j++)
      store_matrix_sync(&y_tile[warp_row + 16 * i][warp_column + 16 * j], sums[i][j], 64, mem_row_major);
  __syncthreads();  // the outputs are whole
  for (int i = threadIdx.x; i < 64 * 64; i += 128)
    y[(top + i / 64) * N + left + i % 64] = y_tile[i / 64][i % 64] + bias[left + i % 64];
}
