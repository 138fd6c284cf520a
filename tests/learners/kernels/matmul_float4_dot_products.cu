// A thread owns one output in an 8 x 16 block, and reads both rows as float4s.
// gpt2lab: matmul --precision float32
// gpt2lab: needs K % 4 == 0
// gpt2lab: launch matmul<<<(ceil(N / 8), ceil(M / 16)), (8, 16)>>>

__global__ void matmul(Out* __restrict__ y, const float* __restrict__ x, const float* __restrict__ w,
                       const float* __restrict__ bias, int M, int N, int K) {
  int n = blockIdx.x * 8 + threadIdx.x;
  int m = blockIdx.y * 16 + threadIdx.y;
  if (m >= M || n >= N) return;
  const float4* a = (const float4*)(x + m * K);
  const float4* b = (const float4*)(w + n * K);
  float sum = bias[n];
  for (int k = 0; k < K / 4; k++) {
    float4 p = a[k], q = b[k];
    sum += p.x * q.x + p.y * q.y + p.z * q.z + p.w * q.w;
  }
  y[m * N + n] = sum;
}
