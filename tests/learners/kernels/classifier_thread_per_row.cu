// A thread walks its 50,000 logits twice, for the maximum and for the sum.
// gpt2lab: classifier
// gpt2lab: needs not probabilities and not gradients
// gpt2lab: launch loss<<<ceil(M / 128), 128>>>
#include <cuda_fp16.h>

__global__ void loss(float* losses, const Logit* logits, const int* targets, int M, int V, int P) {
  int m = blockIdx.x * blockDim.x + threadIdx.x;
  if (m >= M) return;
  const Logit* row = logits + (size_t)m * P;
  float largest = -INFINITY, sum = 0.0f;
  for (int v = 0; v < V; v++)
    largest = fmaxf(largest, (float)row[v]);
  for (int v = 0; v < V; v++)
    sum += expf((float)row[v] - largest);
  losses[m] = logf(sum) + largest - (float)row[targets[m]];
}
