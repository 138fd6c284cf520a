// A warp owns one element of y. A lane owns every 32nd pack of 16 bytes of codes.
// New since vector.cu: no cast from int to float, of which a multiprocessor does only 16 a cycle. Between 2^23 and
// 2^24 floats lie 1 apart, so the float 2^23 with a code spliced into its low bits is 2^23 + code. A subtraction, at
// the full rate, then leaves the code.
#include "common/epilogue.cuh"
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "common/quantized.cuh"
#include "common/reduce.cuh"

using Row = QuantizedRow<BITS, DEPTH, STRIPS>;
constexpr int COUNT = 128 / BITS;
constexpr int ROUNDS = (DEPTH + 32 * COUNT - 1) / (32 * COUNT);

// Code i of a word, less the code of zero.
__device__ inline float code_as_float(unsigned word, int i) {
  constexpr unsigned TWO_TO_THE_23 = 0x4b000000;
  unsigned spliced = BITS == 8 ? __byte_perm(word, TWO_TO_THE_23, 0x7650 + i)  // byte i, under the float's other three
                               : and_or(word >> Format<BITS>::place(i), 15, TWO_TO_THE_23);
  return __uint_as_float(spliced) - (8388608.0f + Format<BITS>::ZERO);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    matvec(Out* y, const Real* x, const unsigned char* w, const float* bias, int N) {
  let_next_kernel_start();
  size_t m = blockIdx.y;
  size_t n = blockIdx.x * WARPS + threadIdx.y;
  if (n >= N) {
    return;
  }
  int lane = threadIdx.x % 32;
  float own_bias = bias[n];
  const Row& row = reinterpret_cast<const Row*>(w)[n];
  uint4 codes[ROUNDS] = {};
  Row::Factors factors[ROUNDS] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int k = (32 * round + lane) * COUNT;
    if (k < DEPTH) {
      codes[round] = row.codes<uint4>(k);
      factors[round] = row.factors(k);
    }
  }
  keep_loads_above();

  wait_for_previous_kernel();  // which writes x; the weights are on their way meanwhile
  Out old = y[m * N + n];
  float sum = 0.0f;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    unsigned words[4] = {codes[round].x, codes[round].y, codes[round].z, codes[round].w};
    float of_products = 0.0f;
    float of_inputs = 0.0f;
#pragma unroll
    for (int first = 0; first < COUNT; first += 8) {
      int k = (32 * round + lane) * COUNT + first;
      Pack<8, Real> inputs = k < DEPTH ? load_pack<8>(x + m * DEPTH + k) : Pack<8, Real>{};
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        float input = inputs.at[i % 8];
        of_products += code_as_float(words[i / Row::PER_WORD], i % Row::PER_WORD) * input;
        of_inputs += input;
      }
    }
    sum += float(factors[round].scale) * of_products;
    if (BITS == 4) {
      sum += float(factors[round].offset()) * of_inputs;
    }
  }
  sum = warp_sum(sum);
  if (lane == 0) {
    y[m * N + n] = finish(sum, own_bias, old);
  }
}
