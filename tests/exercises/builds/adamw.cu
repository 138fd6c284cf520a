// gpt2lab: launch adamw<<<ceil(N / 1024), 256>>>
#include "common/pack.cuh"

__global__ void adamw(float* parameters, float* first_moments, float* second_moments, const float* gradients, size_t N,
                      float learning_rate, float beta1, float beta2, float correction1, float correction2,
                      float epsilon, float weight_decay) {
  auto step = [=](float& p, float& m, float& v, float g) {
    m += (1.0f - beta1) * (g - m);
    v += (1.0f - beta2) * (g * g - v);
    p -= learning_rate * (m / correction1 / (sqrtf(v / correction2) + epsilon) + weight_decay * p);
  };
  size_t at = 4 * thread_in_grid();
  if (at + 4 > N) {
    for (; at < N; ++at) {
      step(parameters[at], first_moments[at], second_moments[at], gradients[at]);
    }
    return;
  }
  auto p = load_pack<4>(parameters + at), m = load_pack<4>(first_moments + at);
  auto v = load_pack<4>(second_moments + at), g = load_pack<4>(gradients + at);
  for (int i = 0; i < 4; ++i) {
    step(p.at[i], m.at[i], v.at[i], g.at[i]);
  }
  store_pack(parameters + at, p);
  store_pack(first_moments + at, m);
  store_pack(second_moments + at, v);
}
