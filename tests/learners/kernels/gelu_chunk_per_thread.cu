// A thread owns 64 elements in a row, as a CPU thread would, so a warp's loads are far apart.
// gpt2lab: gelu --precision float32
// gpt2lab: set CHUNK = 64
// gpt2lab: needs not exact
// gpt2lab: launch gelu<<<ceil(N / (128 * CHUNK)), 128>>>

__global__ void gelu(float* y, const float* x, size_t N) {
  int begin = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK;
  int end = min(begin + CHUNK, (int)N);
  for (int i = begin; i < end; i++) {
    float v = x[i];
    y[i] = 0.5f * v * (1.0f + tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
  }
}
