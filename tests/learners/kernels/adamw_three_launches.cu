// One launch for each line of the formula, as a framework's eager mode would run it.
// gpt2lab: adamw
// gpt2lab: launch update_first<<<ceil(N / 256), 256>>>
// gpt2lab: launch update_second<<<ceil(N / 256), 256>>>
// gpt2lab: launch update_parameters<<<ceil(N / 256), 256>>>

__global__ void update_first(float* first_moments, const float* gradients, size_t N, float beta1) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < N) first_moments[i] += (1.0f - beta1) * (gradients[i] - first_moments[i]);
}

__global__ void update_second(float* second_moments, const float* gradients, size_t N, float beta2) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < N) second_moments[i] += (1.0f - beta2) * (gradients[i] * gradients[i] - second_moments[i]);
}

__global__ void update_parameters(float* parameters, const float* first_moments, const float* second_moments, size_t N,
                                  float learning_rate, float correction1, float correction2, float epsilon,
                                  float weight_decay) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N) return;
  float m = first_moments[i] / correction1;
  float v = second_moments[i] / correction2;
  parameters[i] -= learning_rate * (m / (sqrtf(v) + epsilon) + weight_decay * parameters[i]);
}
