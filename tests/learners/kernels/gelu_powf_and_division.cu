// A thread owns one element, cubes it with powf, and builds tanh from expf and a division.
// gpt2lab: gelu --precision float32
// gpt2lab: needs not exact
// gpt2lab: launch gelu<<<ceil(N / 1024), 1024>>>

__global__ void gelu(float* y, const float* x, size_t N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N) return;
  float inner = sqrtf(2.0f / 3.14159265f) * (x[i] + 0.044715f * powf(x[i], 3.0f));
  float t = 1.0f - 2.0f / (expf(2.0f * inner) + 1.0f);
  y[i] = x[i] * (1.0f + t) / 2.0f;
}
