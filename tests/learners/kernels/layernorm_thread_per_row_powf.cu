// A thread walks its row three times, squares with powf, and takes the root for every output.
// gpt2lab: layernorm --precision float32
// gpt2lab: launch layernorm<<<ceil(M / 512), 512>>>

__global__ void layernorm(float* y, const float* x, const float* gain, const float* bias, int M, int C, float epsilon) {
  int m = blockIdx.x * blockDim.x + threadIdx.x;
  if (m >= M) return;
  float mean = 0.0f, variance = 0.0f;
  for (int c = 0; c < C; c++)
    mean += x[m * C + c] / C;
  for (int c = 0; c < C; c++)
    variance += powf(x[m * C + c] - mean, 2.0f) / C;
  for (int c = 0; c < C; c++)
    y[m * C + c] = (x[m * C + c] - mean) / sqrtf(variance + epsilon) * gain[c] + bias[c];
}
