// Also sums the squared gradients for a log: every warp adds its share to one global float.
// gpt2lab: adamw
// gpt2lab: scratch float norm[1]
// gpt2lab: launch clear<<<1, 1>>>
// gpt2lab: launch adamw<<<ceil(N / 256), 256>>>

__global__ void clear(float* norm) {
  *norm = 0.0f;
}

__global__ void adamw(float* parameters, float* first_moments, float* second_moments, float* norm,
                      const float* gradients, size_t N, float learning_rate, float beta1, float beta2,
                      float correction1, float correction2, float epsilon, float weight_decay) {
  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  float square = 0.0f;
  if (i < N) {
    float g = gradients[i];
    square = g * g;
    float m = first_moments[i] += (1.0f - beta1) * (g - first_moments[i]);
    float v = second_moments[i] += (1.0f - beta2) * (square - second_moments[i]);
    float direction = m / correction1 / (sqrtf(v / correction2) + epsilon);
    parameters[i] -= learning_rate * (direction + weight_decay * parameters[i]);
  }
  for (int offset = 16; offset > 0; offset /= 2)
    square += __shfl_down_sync(0xffffffff, square, offset);
  if (threadIdx.x % 32 == 0) atomicAdd(norm, square);
}
