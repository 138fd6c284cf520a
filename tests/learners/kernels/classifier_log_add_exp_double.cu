// Each thread folds its logits with log(exp(a) + exp(b)) in double, and thread 0 folds the rest.
// gpt2lab: classifier
// gpt2lab: needs not probabilities and not gradients
// gpt2lab: launch loss<<<M, 128>>>
#include <cuda_fp16.h>

__device__ double log_add_exp(double a, double b) {
  return fmax(a, b) + log(1.0 + exp(-fabs(a - b)));
}

__global__ void loss(float* losses, const Logit* logits, const int* targets, int V, int P) {
  __shared__ double partial[128];
  const Logit* row = logits + (size_t)blockIdx.x * P;
  double total = -1e30;
  for (int v = threadIdx.x; v < V; v += blockDim.x)
    total = log_add_exp(total, (float)row[v]);
  partial[threadIdx.x] = total;
  __syncthreads();  // the partial results are written
  if (threadIdx.x == 0) {
    for (int i = 1; i < 128; i++)
      total = log_add_exp(total, partial[i]);
    losses[blockIdx.x] = total - (float)row[targets[blockIdx.x]];
  }
}
