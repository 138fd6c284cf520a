// A warp owns OUTPUTS adjacent elements of y. A lane owns every 32nd pack of four terms of their sums.
// New since warp.cu: with NORMALIZES, x is the residual stream, and each warp does its LayerNorm for itself. That is
// a few instructions, where a kernel of its own is a microsecond. The gain and the shift go into the weights while the
// kernel before still runs:
//   y = scale * sum((w * gain) * (x - mean)) + (sum(w * shift) + bias)
#include "common/epilogue.cuh"
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"

#if NORMALIZES
using In = float;
#else
using In = Real;
#endif
constexpr int COUNT = 16 / sizeof(In);
constexpr int ROUNDS = (DEPTH + 32 * COUNT - 1) / (32 * COUNT);

__device__ inline int start_of(int round) {
  return (32 * round + threadIdx.x % 32) * COUNT;
}

// This lane's packs of a row, with zeros past its end. `at` counts through all of them.
template <class Element>
struct LanePacks {
  Pack<COUNT, Element> packs[ROUNDS] = {};

  __device__ void load(const Element* row) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      if (start_of(round) < DEPTH) {
        packs[round] = load_pack<COUNT>(row + start_of(round));
      }
    }
  }

  __device__ float at(int i) const {
    return packs[i / COUNT].at[i % COUNT];
  }
};

// The sum of term(i) over the whole row.
template <class Term>
__device__ inline float row_sum(Term term) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < ROUNDS * COUNT; ++i) {
    sum += start_of(i / COUNT) < DEPTH ? term(i) : 0.0f;
  }
  return warp_sum(sum);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    matvec(Out* y, const In* x, const Real* w, const float* bias, const float* gain, const float* shift, int N,
           float epsilon) {
  let_next_kernel_start();
  int lane = threadIdx.x % 32;
  size_t m = blockIdx.y;
  int first = (blockIdx.x * WARPS + threadIdx.y) * OUTPUTS;
  int n = min(first + lane % OUTPUTS, N - 1);  // the element that this lane finishes. Past the end the last repeats
  float own_bias = bias[n];
  LanePacks<Real> weights[OUTPUTS];
#pragma unroll
  for (int j = 0; j < OUTPUTS; ++j) {
    weights[j].load(w + size_t(min(first + j, N - 1)) * DEPTH);
  }

  float folded[OUTPUTS][ROUNDS * COUNT];
  if (NORMALIZES) {
    LanePacks<float> gains;
    LanePacks<float> shifts;
    gains.load(gain);
    shifts.load(shift);
#pragma unroll
    for (int j = 0; j < OUTPUTS; ++j) {
      float shifted = row_sum([&](int i) { return weights[j].at(i) * shifts.at(i); });
      own_bias += lane == j ? shifted : 0.0f;
#pragma unroll
      for (int i = 0; i < ROUNDS * COUNT; ++i) {
        folded[j][i] = weights[j].at(i) * gains.at(i);
      }
    }
  }
  if (first >= N) {  // this branch also keeps the compiler from moving the wait above the work so far
    return;
  }

  wait_for_previous_kernel();  // which writes x
  Out old = y[m * N + n];
  LanePacks<In> inputs;
  inputs.load(x + m * DEPTH);
  keep_loads_above();

  float mean = 0.0f;
  float scale = 1.0f;
  if (NORMALIZES) {
    mean = row_sum([&](int i) { return inputs.at(i); }) * (1.0f / DEPTH);
    float squares = row_sum([&](int i) { return (inputs.at(i) - mean) * (inputs.at(i) - mean); });
    scale = rsqrtf(squares * (1.0f / DEPTH) + epsilon);
  }
  float own_sum = 0.0f;
#pragma unroll
  for (int j = 0; j < OUTPUTS; ++j) {
    float sum = row_sum([&](int i) { return (NORMALIZES ? folded[j][i] : weights[j].at(i)) * (inputs.at(i) - mean); });
    own_sum = lane == j ? sum : own_sum;
  }
  if (lane < OUTPUTS && first + lane < N) {
    y[m * N + n] = finish(scale * own_sum, own_bias, old);
  }
}
