// A cooperative-groups tile owns a row, and each lane a run of neighbours, so loads are strided.
// gpt2lab: layernorm
// gpt2lab: launch layernorm<<<ceil(M / 8), 256>>>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

__global__ void layernorm(half* y, const float* x, const float* gain, const float* bias, int M, int C, float epsilon) {
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  int m = blockIdx.x * warp.meta_group_size() + warp.meta_group_rank();
  if (m >= M) return;
  int chunk = (C + 31) / 32, begin = warp.thread_rank() * chunk, end = min(begin + chunk, C);
  float sum = 0.0f, squares = 0.0f;
  for (int c = begin; c < end; c++)
    sum += x[m * C + c];
  float mean = cg::reduce(warp, sum, cg::plus<float>()) / C;
  for (int c = begin; c < end; c++)
    squares += (x[m * C + c] - mean) * (x[m * C + c] - mean);
  float scale = rsqrtf(cg::reduce(warp, squares, cg::plus<float>()) / C + epsilon);
  for (int c = begin; c < end; c++)
    y[m * C + c] = (x[m * C + c] - mean) * scale * gain[c] + bias[c];
}
