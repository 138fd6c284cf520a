// A thread owns one element in a block of 32, and finds its place by 64-bit divisions.
// gpt2lab: embed --precision float32
// gpt2lab: launch embed<<<ceil(B * T * C / 32), 32>>>

__global__ void embed(float* x, const int* tokens, const int* starts, const float* wte, const float* wpe, int B, int T,
                      int S, int C) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= (long long)B * T * C) return;
  long long b = i / ((long long)T * C);
  long long t = (i / C) % T;
  long long c = i % C;
  long long position = starts[b] + t;
  x[i] = wte[(long long)tokens[b * S + position] * C + c] + wpe[position * C + c];
}
