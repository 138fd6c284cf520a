// A block is one warp, which owns a 16 x 16 patch and loads its fragments from global memory.
// gpt2lab: matmul
// gpt2lab: needs M % 16 == 0 and N % 16 == 0 and K % 16 == 0
// gpt2lab: launch matmul<<<(N / 16, M / 16), 32>>>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda;

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  __shared__ __align__(32) float patch[256];
  int top = blockIdx.y * 16, left = blockIdx.x * 16;
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
  wmma::fill_fragment(sum, 0.0f);
  for (int k = 0; k < K; k += 16) {
    wmma::load_matrix_sync(a, x + top * K + k, K);
    wmma::load_matrix_sync(b, w + left * K + k, K);
    wmma::mma_sync(sum, a, b, sum);
  }
  wmma::store_matrix_sync(patch, sum, 16, wmma::mem_row_major);
  __syncwarp();  // the patch is whole
  for (int i = threadIdx.x; i < 256; i += 32)
    y[(top + i / 16) * N + left + i % 16] = patch[i] + bias[left + i % 16];
}
