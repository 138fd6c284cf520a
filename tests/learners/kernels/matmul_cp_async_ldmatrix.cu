// Two padded 128 x 32 stages filled by cp.async feed ldmatrix and mma.sync, 32 x 64 a warp.
// gpt2lab: matmul
// gpt2lab: needs M % 128 == 0 and N % 128 == 0 and K % 32 == 0
// gpt2lab: launch matmul<<<(N / 128, M / 128), 256>>>
#include <cuda_fp16.h>

__device__ unsigned address(const void* p) {
  return __cvta_generic_to_shared(p);
}

__device__ void fetch(half (*tile)[40], const half* source, int K) {
  for (int r = threadIdx.x / 4, k = threadIdx.x % 4 * 8; r < 128; r += 64)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(&tile[r][k])), "l"(source + r * K + k));
}

__device__ void load(unsigned* r, const half* p) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address(p)));
}

__device__ void mma(float* c, const unsigned* a, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__global__ void __launch_bounds__(256) matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  __shared__ __align__(16) half xs[2][128][40], ws[2][128][40];
  int lane = threadIdx.x % 32, row = threadIdx.x / 64 * 32, column = threadIdx.x / 32 % 2 * 64;
  x += blockIdx.y * 128 * K;
  w += blockIdx.x * 128 * K;
  float c[2][8][4] = {};
  fetch(xs[0], x, K);
  fetch(ws[0], w, K);
  for (int next = 32, stage = 0; next <= K; next += 32, stage ^= 1) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();  // this stage is whole, and nobody still reads the other
    if (next < K) {
      fetch(xs[stage ^ 1], x + next, K);
      fetch(ws[stage ^ 1], w + next, K);
    }
#pragma unroll
    for (int k = 0; k < 32; k += 16) {
      unsigned a[2][4], b[4][4];
      for (int i = 0; i < 2; i++)
        load(a[i], &xs[stage][row + 16 * i + lane % 16][k + lane / 16 * 8]);
      for (int j = 0; j < 4; j++)
        load(b[j], &ws[stage][column + 16 * j + lane % 16][k + lane / 16 * 8]);
      for (int i = 0; i < 2; i++)
        for (int j = 0; j < 8; j++)
          mma(c[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }
#pragma unroll
  for (int e = 0; e < 64; e++) {
    int m = blockIdx.y * 128 + row + e / 32 * 16 + e % 4 / 2 * 8 + lane / 4;
    int n = blockIdx.x * 128 + column + e / 4 % 8 * 8 + lane % 4 * 2 + e % 2;
    y[m * N + n] = c[e / 32][e / 4 % 8][e % 4] + bias[n];
  }
}
