// With STOPWATCH=1, each block records the time of three events in every stage. The last token's timestamps remain. An
// SM's clock is precise but its own, and the GPU's timer is shared but coarse. So timestamps are taken from the SM's
// clock, and converted to the GPU's time at the end.
#pragma once
#include "megakernel/shape.cuh"

enum Event { WEIGHTS_READY, INPUTS_READY, OUTPUTS_SENT, EVENTS };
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

// Reads both clocks just as the coarse one ticks.
__device__ inline BothClocks at_next_tick() {
  long long before = gpu_nanoseconds();
  long long now = before;
  for (int spins = 0; now == before && spins < MOST_LAPS; ++spins) {
    now = gpu_nanoseconds();
  }
  return {clock64(), now};
}

struct Stopwatch {
  unsigned long long* timestamps;  // this block's: (STAGES, EVENTS). An event that never happens stays 0
  int stage = 0;
  BothClocks first;

  __device__ void start() {
    if (STOPWATCH && threadIdx.x == 0) {
      for (int i = 0; i < STAGES * EVENTS; ++i) {
        timestamps[i] = 0;
      }
      first = at_next_tick();
    }
  }

  __device__ void record(Event event, int by = EPILOGUE_WARP) {
    if (STOPWATCH && threadIdx.x == (event == OUTPUTS_SENT ? 32 * by : 0)) {
      timestamps[stage * EVENTS + event] = clock64();
    }
    if (event == OUTPUTS_SENT && ++stage == STAGES) {
      stage = 0;
    }
  }

  __device__ void finish() const {
    if (STOPWATCH && threadIdx.x == 0) {
      BothClocks last = at_next_tick();
      double cycle = double(last.nanoseconds - first.nanoseconds) / (last.cycles - first.cycles);
      for (int i = 0; i < STAGES * EVENTS; ++i) {
        timestamps[i] = timestamps[i] ? last.nanoseconds - llrint((last.cycles - timestamps[i]) * cycle) : 0;
      }
    }
  }
};
