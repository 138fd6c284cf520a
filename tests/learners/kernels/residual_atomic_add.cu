// Adds with atomicAdd to be safe, though no two threads share an element.
// gpt2lab: residual
// gpt2lab: launch add<<<ceil(N / 512), 512>>>
#include <cuda_fp16.h>

__global__ void add(float* x, const half* branch, size_t N) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < N) {
    atomicAdd(&x[i], __half2float(branch[i]));
  }
}
