// The form of wgmma that attention's second product needs: its first operand is what the softmax left in registers.
#pragma once
#include "common/wgmma.cuh"

// sums (64 x 64) += a (64 x 16) times b (16 x 64). Each warp holds its 16 rows of `a` as it would for mma.
// `b` describes 16 whole rows of a swizzled tile. It is not transposed, unlike start_wgmma's: the last 1 says so.
__device__ inline void start_wgmma_from_registers(float (&sums)[8][4], const unsigned (&a)[4], unsigned long long b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" WGMMA_NAMES_64
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : WGMMA_SUMS_64
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Keeps the compiler from computing these operands any later, in the midst of a group of wgmmas.
template <int FRAGMENTS>
__device__ inline void pin(unsigned (&operands)[FRAGMENTS][4]) {
#pragma unroll
  for (int n = 0; n < FRAGMENTS; ++n) {
    asm volatile("" : "+r"(operands[n][0]), "+r"(operands[n][1]), "+r"(operands[n][2]), "+r"(operands[n][3])::"memory");
  }
}
