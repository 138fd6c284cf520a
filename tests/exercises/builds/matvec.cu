// gpt2lab: launch matvec<<<(ceil(N / 8), ceil(M / 8)), (32, 8)>>>
#include "common/pack.cuh"
#include "common/reduce.cuh"

__global__ void matvec(Out* y, const half* x, const half* w, const float* bias, int M, int N, int K) {
  __shared__ __align__(16) half rows[8][256];
  int first_m = blockIdx.y * 8, count = min(8, M - first_m), n = blockIdx.x * 8 + threadIdx.y;
  float sums[8] = {};
  for (int first = 0; first < K; first += 256) {
    int k = first + 8 * threadIdx.x;
    __syncthreads();
    if (k < K && threadIdx.y < count) {
      store_pack(&rows[threadIdx.y][k - first], load_pack<8>(x + size_t(first_m + threadIdx.y) * K + k));
    }
    __syncthreads();
    if (k < K && n < N) {
      auto weights = load_pack<8>(w + size_t(n) * K + k);
#pragma unroll
      for (int m = 0; m < 8; ++m) {
        if (m < count) {
          auto inputs = load_pack<8>(&rows[m][k - first]);
          for (int i = 0; i < 8; ++i) {
            sums[m] += float(weights.at[i]) * float(inputs.at[i]);
          }
        }
      }
    }
  }
#pragma unroll
  for (int m = 0; m < 8; ++m) {
    float sum = warp_sum(sums[m]);
    if (threadIdx.x == 0 && m < count && n < N) {
      y[size_t(first_m + m) * N + n] = Out(sum + bias[n]);
    }
  }
}
