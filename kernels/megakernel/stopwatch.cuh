// With STOPWATCH=1, each block notes when it reaches three moments of every stage. The last token's notes remain.
// An SM's own clock is fine but private, and the GPU's is shared but coarse. So the notes are taken by the first, and
// converted to the second at the end.
#pragma once
#include "megakernel/shape.cuh"

enum Moment { WEIGHTS_HERE, INPUTS_HERE, OUTPUTS_SENT, MOMENTS };
constexpr int STAGES = 1 + 5 * LAYERS + 2;  // the embedding, five a layer, the head, sampling

struct BothClocks {
  long long cycles;
  long long nanoseconds;
};

__device__ inline long long gpu_nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Reads both just as the coarse one ticks.
__device__ inline BothClocks at_next_tick() {
  long long before = gpu_nanoseconds();
  long long now = before;
  for (int laps = 0; now == before && laps < MOST_LAPS; ++laps) {
    now = gpu_nanoseconds();
  }
  return {clock64(), now};
}

struct Stopwatch {
  unsigned long long* notes;  // this block's: (STAGES, MOMENTS). A moment that never comes stays 0
  int stage = 0;
  BothClocks first;

  __device__ void start() {
    if (STOPWATCH && threadIdx.x == 0) {
      for (int i = 0; i < STAGES * MOMENTS; ++i) {
        notes[i] = 0;
      }
      first = at_next_tick();
    }
  }

  __device__ void note(Moment moment, int by = SENDER) {
    if (STOPWATCH && threadIdx.x == (moment == OUTPUTS_SENT ? 32 * by : 0)) {
      notes[stage * MOMENTS + moment] = clock64();
    }
    if (moment == OUTPUTS_SENT && ++stage == STAGES) {
      stage = 0;
    }
  }

  __device__ void finish() const {
    if (STOPWATCH && threadIdx.x == 0) {
      BothClocks last = at_next_tick();
      double cycle = double(last.nanoseconds - first.nanoseconds) / (last.cycles - first.cycles);
      for (int i = 0; i < STAGES * MOMENTS; ++i) {
        notes[i] = notes[i] ? last.nanoseconds - llrint((last.cycles - notes[i]) * cycle) : 0;
      }
    }
  }
};
