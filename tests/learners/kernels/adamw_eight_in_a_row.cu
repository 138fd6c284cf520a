// A thread updates eight neighbouring parameters one by one, so a warp's accesses are 32 bytes apart.
// gpt2lab: adamw
// gpt2lab: launch adamw<<<ceil(N / 8 / 256), 256>>>

__global__ void adamw(float* parameters, float* first_moments, float* second_moments, const float* gradients, size_t N,
                      float learning_rate, float beta1, float beta2, float correction1, float correction2,
                      float epsilon, float weight_decay) {
  size_t first = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * 8;
  for (size_t i = first; i < first + 8 && i < N; i++) {
    first_moments[i] += (1.0f - beta1) * (gradients[i] - first_moments[i]);
    second_moments[i] += (1.0f - beta2) * (gradients[i] * gradients[i] - second_moments[i]);
    float denominator = sqrtf(second_moments[i] / correction2) + epsilon;
    parameters[i] -= learning_rate * (first_moments[i] / correction1 / denominator + weight_decay * parameters[i]);
  }
}
