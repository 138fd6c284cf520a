// gpt2lab: set THREADS = 256, 128
// gpt2lab: set ITEMS = 4, 1, 8
// gpt2lab: launch gelu<<<ceil(N / (THREADS * ITEMS)), THREADS>>>
__global__ void gelu(float* __restrict__ y, const float* __restrict__ x, size_t N) {
  for (int item = 0; item < ITEMS; ++item) {
    size_t at = (size_t(blockIdx.x) * ITEMS + item) * THREADS + threadIdx.x;
    if (at < N) {
      float v = x[at];
      y[at] = v / (1.0f + expf(-1.5957691216f * (v + 0.044715f * v * v * v)));
    }
  }
}
