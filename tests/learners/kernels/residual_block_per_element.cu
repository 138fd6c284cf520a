// Every element gets a block of its own, with one thread in it.
// gpt2lab: residual
// gpt2lab: launch add<<<N, 1>>>
#include <cuda_fp16.h>

__global__ void add(float* x, const half* branch) {
  int i = blockIdx.x;
  float sum = x[i] + __half2float(branch[i]);
  x[i] = sum;
}
