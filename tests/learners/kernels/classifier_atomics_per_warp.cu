// A thread owns one logit, and each warp sends its maximum, then its sum, to the row by atomics.
// gpt2lab: classifier
// gpt2lab: needs not probabilities and not gradients and M <= 65535
// gpt2lab: scratch int maxima[M]
// gpt2lab: scratch float sums[M]
// gpt2lab: launch clear<<<ceil(M / 256), 256>>>
// gpt2lab: launch find_maxima<<<(ceil(V / 512), M), 512>>>
// gpt2lab: launch find_sums<<<(ceil(V / 512), M), 512>>>
// gpt2lab: launch finish<<<ceil(M / 256), 256>>>
#include <cuda_fp16.h>

// atomicMax takes no floats, and the shift need only be near the maximum, so it is a whole number.
__global__ void clear(int* maxima, float* sums, int M) {
  int m = blockIdx.x * blockDim.x + threadIdx.x;
  if (m >= M) return;
  maxima[m] = -1000000;
  sums[m] = 0.0f;
}

__global__ void find_maxima(int* maxima, const Logit* logits, int V, int P) {
  int v = min((int)(blockIdx.x * blockDim.x + threadIdx.x), V - 1), m = blockIdx.y;
  int largest = (int)(float)logits[(size_t)m * P + v];
  for (int offset = 16; offset > 0; offset /= 2)
    largest = max(largest, __shfl_down_sync(~0u, largest, offset));
  if (threadIdx.x % 32 == 0) atomicMax(&maxima[m], largest);
}

__global__ void find_sums(float* sums, const int* maxima, const Logit* logits, int V, int P) {
  int v = blockIdx.x * blockDim.x + threadIdx.x, m = blockIdx.y;
  float sum = v < V ? expf((float)logits[(size_t)m * P + v] - maxima[m]) : 0.0f;
  for (int offset = 16; offset > 0; offset /= 2)
    sum += __shfl_down_sync(~0u, sum, offset);
  if (threadIdx.x % 32 == 0) atomicAdd(&sums[m], sum);
}

__global__ void finish(float* losses, const float* sums, const int* maxima, const Logit* logits, const int* targets,
                       int M, int P) {
  int m = blockIdx.x * blockDim.x + threadIdx.x;
  if (m < M) losses[m] = logf(sums[m]) + maxima[m] - (float)logits[(size_t)m * P + targets[m]];
}
