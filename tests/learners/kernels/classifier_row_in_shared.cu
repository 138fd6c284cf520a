// A block keeps its whole row in 100 KB of shared memory, so few warps fit a multiprocessor.
// gpt2lab: classifier
// gpt2lab: needs not probabilities and not gradients and not wide
// gpt2lab: launch loss<<<M, 128, 2 * P>>>
#include <cuda_fp16.h>

__global__ void loss(float* losses, const half* logits, const int* targets, int V, int P) {
  extern __shared__ half row[];
  __shared__ float maxima[128], sums[128];
  float largest = -INFINITY, sum = 0.0f;
  for (int v = threadIdx.x; v < V; v += blockDim.x) {
    row[v] = logits[(size_t)blockIdx.x * P + v];
    largest = fmaxf(largest, __half2float(row[v]));
  }
  maxima[threadIdx.x] = largest;
  __syncthreads();  // the row and the maxima are written
  for (int i = 0; i < 128; i++)
    largest = fmaxf(largest, maxima[i]);
  for (int v = threadIdx.x; v < V; v += blockDim.x)
    sum += expf(__half2float(row[v]) - largest);
  sums[threadIdx.x] = sum;
  __syncthreads();  // the sums are written
  if (threadIdx.x == 0) {
    for (int i = 1; i < 128; i++)
      sum += sums[i];
    losses[blockIdx.x] = logf(sum) + largest - __half2float(row[targets[blockIdx.x]]);
  }
}
