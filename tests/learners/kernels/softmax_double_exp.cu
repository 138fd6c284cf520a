// A block is one warp and owns a row, with exp and the division in double.
// gpt2lab: softmax --precision float32
// gpt2lab: needs window >= T
// gpt2lab: launch softmax<<<H * T, 32>>>

__global__ void softmax(float* probabilities, const float* scores, int T) {
  int t = blockIdx.x % T;
  const float* in = scores + (size_t)blockIdx.x * T;
  float* out = probabilities + (size_t)blockIdx.x * T;
  double largest = -1e300, sum = 0.0;
  for (int j = threadIdx.x; j <= t; j += 32)
    largest = fmax(largest, (double)in[j]);
  for (int mask = 16; mask > 0; mask /= 2)
    largest = fmax(largest, __shfl_xor_sync(0xffffffff, largest, mask));
  for (int j = threadIdx.x; j <= t; j += 32)
    sum += exp(in[j] - largest);
  for (int mask = 16; mask > 0; mask /= 2)
    sum += __shfl_xor_sync(0xffffffff, sum, mask);
  for (int j = threadIdx.x; j < T; j += 32)
    out[j] = j <= t ? exp(in[j] - largest) / sum : 0.0;
}
