// A warp owns 16 queries and multiplies with wmma, passing scores and outputs through shared memory.
// gpt2lab: attention
// gpt2lab: needs window >= T and T % 16 == 0 and D == 64
// gpt2lab: launch attend<<<(T / 16, H, B), 32>>>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

__global__ void attend(half* y, const half* qkv, int T, int H) {
  __shared__ __align__(32) float scores[16][16], out[16][72];
  __shared__ __align__(32) half weights[16][16];
  int top = blockIdx.x * 16, row = threadIdx.x / 2, side = threadIdx.x % 2, C = H * 64;
  const half* head = qkv + blockIdx.z * T * 3 * C + blockIdx.y * 64;
  fragment<matrix_a, 16, 16, 16, half, row_major> queries[4], weight;
  fragment<matrix_b, 16, 16, 16, half, col_major> key;
  fragment<matrix_b, 16, 16, 16, half, row_major> value;
  fragment<accumulator, 16, 16, 16, float> product;
  for (int i = 0; i < 4; i++)
    load_matrix_sync(queries[i], head + top * 3 * C + 16 * i, 3 * C);
  for (int d = side; d < 64; d += 2)
    out[row][d] = 0.0f;
  float largest = -INFINITY, sum = 0.0f;
  for (int start = 0; start <= top; start += 16) {
    fill_fragment(product, 0.0f);
    for (int i = 0; i < 4; i++) {
      load_matrix_sync(key, head + start * 3 * C + C + 16 * i, 3 * C);
      mma_sync(product, queries[i], key, product);
    }
    store_matrix_sync(&scores[0][0], product, 16, mem_row_major);
    __syncwarp();  // the scores are whole
    float before = largest;
    for (int j = side; j < 16; j += 2)
      if (start + j <= top + row) largest = fmaxf(largest, scores[row][j] / 8);
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    float fade = __expf(before - largest);
    sum *= fade;
    for (int j = side; j < 16; j += 2) {
      float p = start + j <= top + row ? __expf(scores[row][j] / 8 - largest) : 0.0f;
      weights[row][j] = p;
      sum += p;
    }
    for (int d = side; d < 64; d += 2)
      out[row][d] *= fade;
    __syncwarp();  // the weights and the faded outputs are written
    load_matrix_sync(weight, &weights[0][0], 16);
    for (int d = 0; d < 64; d += 16) {
      load_matrix_sync(value, head + start * 3 * C + 2 * C + d, 3 * C);
      load_matrix_sync(product, &out[0][d], 72, mem_row_major);
      mma_sync(product, weight, value, product);
      store_matrix_sync(&out[0][d], product, 72, mem_row_major);
    }
    __syncwarp();  // the outputs are written
  }
  sum += __shfl_xor_sync(~0u, sum, 1);
  for (int d = side; d < 64; d += 2)
    y[(blockIdx.z * T + top + row) * C + blockIdx.y * 64 + d] = out[row][d] / sum;
}
