// A warp owns one element of y, as in matvec/warp.cu. A lane owns every 32nd term of its sum.
// For each weight it loads the word that has the code, and the group's scale. w has half or a third of the bytes that
// it has in float16, but a load brings a lane only one weight.
#include "common/epilogue.cuh"
#include "common/quantized.cuh"
#include "common/reduce.cuh"

using Row = QuantizedRow<BITS, DEPTH, STRIPS>;

extern "C" __global__ void matvec(Out* y, const Real* x, const unsigned char* w, const float* bias, int N) {
  size_t m = blockIdx.y;
  size_t n = blockIdx.x * WARPS + threadIdx.y;
  if (n >= N) {
    return;
  }
  const Row& row = reinterpret_cast<const Row*>(w)[n];
  float sum = 0.0f;
  for (int k = threadIdx.x; k < DEPTH; k += 32) {
    sum += row[k] * float(x[m * DEPTH + k]);
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) {
    y[m * N + n] = finish(sum, bias[n], y[m * N + n]);
  }
}
