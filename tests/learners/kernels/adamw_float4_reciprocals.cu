// A thread updates four parameters through float4s, and multiplies by the corrections' reciprocals.
// gpt2lab: adamw
// gpt2lab: needs N % 4 == 0
// gpt2lab: launch adamw<<<ceil(N / 4 / 128), 128>>>

__global__ void adamw(float* parameters, float* first_moments, float* second_moments, const float* gradients, size_t N,
                      float learning_rate, float beta1, float beta2, float correction1, float correction2,
                      float epsilon, float weight_decay) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N / 4) return;
  float4 p = ((float4*)parameters)[i];
  float4 m = ((float4*)first_moments)[i];
  float4 v = ((float4*)second_moments)[i];
  float4 g = ((const float4*)gradients)[i];
  float scale1 = 1.0f / correction1, scale2 = 1.0f / correction2;
  auto step = [&](float& p, float& m, float& v, float g) {
    m += (1.0f - beta1) * (g - m);
    v += (1.0f - beta2) * (g * g - v);
    p -= learning_rate * (__fdividef(m * scale1, sqrtf(v * scale2) + epsilon) + weight_decay * p);
  };
  step(p.x, m.x, v.x, g.x);
  step(p.y, m.y, v.y, g.y);
  step(p.z, m.z, v.z, g.z);
  step(p.w, m.w, v.w, g.w);
  ((float4*)parameters)[i] = p;
  ((float4*)first_moments)[i] = m;
  ((float4*)second_moments)[i] = v;
}
