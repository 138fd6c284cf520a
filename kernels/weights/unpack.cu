// Converts one quantized matrix, for a product that has no quantized kernel. A thread owns COUNT adjacent weights:
// eight halves, which it stores at once, or else a single weight.
#include "common/quantized.cuh"

using Row = QuantizedRow<BITS, DEPTH, STRIPS>;

extern "C" __global__ void unpack(Real* w, const unsigned char* packed, int N) {
  size_t first = COUNT * thread_in_grid();
  if (first >= size_t(N) * DEPTH) {
    return;
  }
  const Row& row = reinterpret_cast<const Row*>(packed)[first / DEPTH];
  int k = first % DEPTH;
#if COUNT == 8
  *reinterpret_cast<uint4*>(w + first) = to_halves(row.codes<Row::Eight>(k), row.factors(k));
#else
  w[first] = row[k];
#endif
}
