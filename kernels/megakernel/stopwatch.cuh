// With STOPWATCH=1, each block notes when it reaches three moments of every stage. The last token's notes remain.
#pragma once
#include "megakernel/shape.cuh"

enum Moment { WEIGHTS_HERE, INPUTS_HERE, OUTPUTS_SENT, MOMENTS };
constexpr int STAGES = 1 + 5 * LAYERS + 2;  // the embedding, five a layer, the head, sampling

struct Stopwatch {
  unsigned long long* nanoseconds;  // (BLOCKS, STAGES, MOMENTS), by a clock that all SMs share
  int stage = 0;

  __device__ void note(Moment moment) {
#if STOPWATCH
    if (threadIdx.x == 0) {
      unsigned long long now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      nanoseconds[(blockIdx.x * STAGES + stage) * MOMENTS + moment] = now;
    }
    if (moment == OUTPUTS_SENT && ++stage == STAGES) {
      stage = 0;
    }
#endif
  }
};
