// All arithmetic is in double, and each multiprocessor gets a single warp.
// gpt2lab: adamw
// gpt2lab: launch adamw<<<multiprocessors, 32>>>

__global__ void adamw(float* parameters, float* first_moments, float* second_moments, const float* gradients, size_t N,
                      float learning_rate, float beta1, float beta2, float correction1, float correction2,
                      float epsilon, float weight_decay) {
  for (size_t i = blockIdx.x * 32 + threadIdx.x; i < N; i += gridDim.x * 32) {
    double g = gradients[i], p = parameters[i];
    double m = first_moments[i], v = second_moments[i];
    m += (1.0 - beta1) * (g - m);
    v += (1.0 - beta2) * (g * g - v);
    first_moments[i] = m;
    second_moments[i] = v;
    parameters[i] = p - learning_rate * (m / correction1 / (sqrt(v / correction2) + epsilon) + weight_decay * p);
  }
}
