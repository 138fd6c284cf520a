// Treats the array as rows of 768, with threadIdx.x on the row, so every access is strided.
// gpt2lab: residual
// gpt2lab: set WIDTH = 768
// gpt2lab: launch add<<<(ceil(N / WIDTH / 32), WIDTH / 8), (32, 8)>>>
#include <cuda_fp16.h>

__global__ void add(float* x, const half* branch, size_t N) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  int column = blockIdx.y * blockDim.y + threadIdx.y;
  size_t i = (size_t)row * WIDTH + column;
  if (i < N) x[i] += __half2float(branch[i]);
}
