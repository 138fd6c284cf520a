// gpt2lab: set WARPS = 4
// gpt2lab: needs K % 32 == 0 and STRIPS == 1
// gpt2lab: launch quantized_matvec<<<(ceil(N / WARPS), M), (32, WARPS)>>>
#include "common/pack.cuh"
#include "common/quantized.cuh"
#include "common/reduce.cuh"

using Row = QuantizedRow<BITS, DEPTH>;

__global__ void quantized_matvec(Out* y, const Real* x, const unsigned char* w, const float* bias, int N) {
  int n = blockIdx.x * WARPS + threadIdx.y;
  if (n >= N) {
    return;
  }
  const Row& row = reinterpret_cast<const Row*>(w)[n];
  x += blockIdx.y * DEPTH;
  float total = 0.0f;
  for (int k = GROUP * threadIdx.x; k < DEPTH; k += 32 * GROUP) {
    uint4 words[BITS / 4];
    for (int i = 0; i < BITS / 4; ++i) {
      words[i] = row.codes<uint4>(k + 16 * i);
    }
    Row::Factors factors = row.factors(k);
#pragma unroll
    for (int i = 0; i < GROUP / 8; ++i) {
      uint4 weights = to_halves(reinterpret_cast<Row::Eight*>(words)[i], factors);
      Pack<8, half> inputs = load_pack<8>(x + k + 8 * i);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        total += float(reinterpret_cast<half*>(&weights)[j]) * float(inputs.at[j]);
      }
    }
  }
  total = warp_sum(total);
  if (threadIdx.x == 0) {
    y[blockIdx.y * N + n] = Out(total + bias[n]);
  }
}
