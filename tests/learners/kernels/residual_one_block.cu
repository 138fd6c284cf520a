// One block of 1,024 threads walks the whole array.
// gpt2lab: residual --precision float32
// gpt2lab: launch add<<<1, 1024>>>

__global__ void add(float* x, const float* branch, size_t N) {
  int index = threadIdx.x;
  int stride = blockDim.x;
  for (int i = index; i < N; i += stride) {
    x[i] = x[i] + branch[i];
  }
}
