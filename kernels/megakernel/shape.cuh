// The model's shape and the grid's, both known to the compiler, and the share of the work that falls to a block.
#pragma once
#include "common/basics.cuh"

constexpr int C = WIDTH;
constexpr int H = HEADS;
constexpr int D = C / H;

// A block has eight consumer warps, which multiply; an epilogue warp, which adds up their results and sends them to the
// other blocks; and a producer warp, which loads the weights.
constexpr int CONSUMERS = 8;
constexpr int EPILOGUE_WARP = CONSUMERS;
constexpr int PRODUCER_WARP = CONSUMERS + 1;

__device__ constexpr int ceil_div(int count, int size) {
  return (count + size - 1) / size;
}

__device__ constexpr int smaller(int a, int b) {
  return a < b ? a : b;
}

__device__ constexpr int larger(int a, int b) {
  return a > b ? a : b;
}

// The compiler works out all that depends only on the thread before the loop over the layers, and keeps it in dozens of
// registers. For one row of a wide model the tiles need those, so the thread's number is read afresh at each use.
__device__ inline unsigned thread() {
  unsigned number = threadIdx.x;
#if WIDTH > 1024 && !defined(NEW_TOKENS)
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
#endif
  return number;
}

__device__ inline int lane() {
  return thread() % 32;
}

__device__ inline int warp() {
  return thread() / 32;
}

// A segment is C adjacent weights: a whole row of most matrices, and a quarter of a row of the MLP's second. Copies and
// addresses count in halves, and SEGMENT is how many a segment takes. The host defines BITS only for quantized weights,
// whose segments are strips. `load_eight` converts them, and from there on the kernels are the same for any weights.
#ifdef BITS
#include "common/quantized.cuh"
#define HEAD_BITS 8
#define SEGMENT(bits) int(sizeof(QuantizedRow<bits, C>) / sizeof(half))

// This lane's eight weights in a chunk of 32, which is one group, or zeros if there is no such chunk. Only the loads
// depend on that. A branch around the conversion too would make each chunk's loads wait for the chunk before it.
template <int WEIGHT_BITS>
__device__ inline uint4 load_eight(const half* segment, int chunk, bool exists) {
  using Row = QuantizedRow<WEIGHT_BITS, C>;
  using Eight = typename Row::Eight;
  auto& strip = reinterpret_cast<const Row*>(segment)->strips[0];
  Eight codes = exists ? reinterpret_cast<const Eight*>(strip.words)[4 * chunk + lane() % 4] : Eight{};
  unsigned factors = 0;  // as one word, which the compiler would otherwise split into halves and join again
  if (exists) {
    memcpy(&factors, &strip.factors[chunk], sizeof(strip.factors[chunk]));
  }
  return to_halves(codes, reinterpret_cast<typename Row::Factors&>(factors));
}
#else
#define BITS 16
#define HEAD_BITS 16
#define SEGMENT(bits) C

template <int WEIGHT_BITS>
__device__ inline uint4 load_eight(const half* segment, int chunk, bool exists) {
  return exists ? *reinterpret_cast<const uint4*>(segment + (32 * chunk + lane() % 4 * 8)) : uint4{};
}
#endif

struct Norm {
  float gain[C];
  float bias[C];
};

template <int N, int K>
struct Linear {
  half weight[N][K / C * SEGMENT(BITS)];
  float bias[N];
};

// The host lays each layer's tensors out in this order.
struct alignas(16) Layer {
  Norm norm1;
  Linear<3 * C, C> qkv;
  Linear<C, C> proj;
  Norm norm2;
  Linear<HIDDEN, C> up;
  Linear<C, HIDDEN> down;
};
static_assert(sizeof(Layer) == LAYER_BYTES, "the host's layers are laid out otherwise");

// The rows that this block owns, of a matrix that has N. They are dealt out UNIT at a time.
template <int N, int UNIT = 1>
struct OwnRows {
  static constexpr int MAX_COUNT = UNIT * ceil_div(N / UNIT, BLOCKS);
  int first = UNIT * (blockIdx.x * (N / UNIT) / BLOCKS);
  int count = UNIT * ((blockIdx.x + 1) * (N / UNIT) / BLOCKS) - first;
};
static_assert(BLOCKS <= C, "a block with no rows could fall behind unnoticed");

// A tile is 8 segments. Every block goes through as many tiles as the block with the most rows.
constexpr int MAX_SEGMENTS = HIDDEN / C;
static_assert(HIDDEN % C == 0 && 4 % MAX_SEGMENTS == 0, "a row must be one, two or four segments");

template <int N, int K>
constexpr int tiles_of = ceil_div(OwnRows<N>::MAX_COUNT * (K / C), 8);
