// A warp owns 16 x 32 outputs, and fills the registers of mma.sync by hand from global memory.
// gpt2lab: matmul
// gpt2lab: needs M % 64 == 0 and N % 32 == 0 and K % 16 == 0
// gpt2lab: launch matmul<<<(N / 32, M / 64), 128>>>
#include <cuda_fp16.h>

__device__ unsigned pair(const half* p) {
  return *reinterpret_cast<const unsigned*>(p);
}

__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  int group = threadIdx.x % 32 / 4, inner = threadIdx.x % 4 * 2;
  int m = blockIdx.y * 64 + threadIdx.x / 32 * 16 + group, left = blockIdx.x * 32;
  float c[4][4] = {};
  for (int k = inner; k < K; k += 16) {
    const half* a = x + m * K + k;
    unsigned a0 = pair(a), a1 = pair(a + 8 * K), a2 = pair(a + 8), a3 = pair(a + 8 * K + 8);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const half* b = w + (left + 8 * j + group) * K + k;
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
          "{%0,%1,%2,%3};"
          : "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
          : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(pair(b)), "r"(pair(b + 8)));
    }
  }
  for (int j = 0; j < 4; j++) {
    for (int e = 0; e < 4; e++) {
      int n = left + 8 * j + inner + e % 2;
      y[(m + e / 2 * 8) * N + n] = c[j][e] + bias[n];
    }
  }
}
