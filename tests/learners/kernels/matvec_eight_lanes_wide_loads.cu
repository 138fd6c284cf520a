// Eight lanes share a row of w, which they read 16 bytes at a time.
// gpt2lab: matvec
// gpt2lab: needs K % 8 == 0
// gpt2lab: launch matvec<<<(ceil(N / 16), M), 128>>>
#include <cuda_fp16.h>

__global__ void matvec(Out* y, const half* __restrict__ x, const half* __restrict__ w, const float* bias, int N,
                       int K) {
  int n = blockIdx.x * 16 + threadIdx.x / 8, m = blockIdx.y;
  const float4* vector = (const float4*)(x + m * K);
  const float4* row = (const float4*)(w + (size_t)min(n, N - 1) * K);
  float sum = 0.0f;
#pragma unroll 4
  for (int i = threadIdx.x % 8; i < K / 8; i += 8) {
    float4 a = vector[i], b = row[i];
    for (int j = 0; j < 4; j++) {
      float2 p = __half22float2(((half2*)&a)[j]), q = __half22float2(((half2*)&b)[j]);
      sum += p.x * q.x + p.y * q.y;
    }
  }
  for (int offset = 4; offset > 0; offset /= 2)
    sum += __shfl_down_sync(0xffffffff, sum, offset, 8);
  if (threadIdx.x % 8 == 0 && n < N) y[m * N + n] = sum + bias[n];
}
