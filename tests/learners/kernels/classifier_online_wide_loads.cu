// A warp reads its row once, eight halves a lane, and rescales its sum once a load.
// gpt2lab: classifier
// gpt2lab: needs not probabilities and not gradients and not wide and P % 8 == 0
// gpt2lab: launch loss<<<ceil(M / 4), 128>>>
#include <cuda_fp16.h>

__global__ void loss(float* losses, const half* logits, const int* targets, int M, int V, int P) {
  int m = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (m >= M) return;
  const half* row = logits + (size_t)m * P;
  float largest = -1e30f, sum = 0.0f;
  for (int v = lane * 8; v < V; v += 256) {
    int4 pack = *(const int4*)(row + v);
    float values[8], before = largest;
    for (int i = 0; i < 8; i++) {
      values[i] = v + i < V ? __half2float(((half*)&pack)[i]) : -INFINITY;
      largest = fmaxf(largest, values[i]);
    }
    sum *= __expf(before - largest);
    for (int i = 0; i < 8; i++)
      sum += __expf(values[i] - largest);
  }
  float overall = largest;
  for (int mask = 16; mask > 0; mask /= 2)
    overall = fmaxf(overall, __shfl_xor_sync(~0u, overall, mask));
  sum *= __expf(largest - overall);
  for (int mask = 16; mask > 0; mask /= 2)
    sum += __shfl_xor_sync(~0u, sum, mask);
  if (lane == 0) losses[m] = __logf(sum) + overall - __half2float(row[targets[m]]);
}
