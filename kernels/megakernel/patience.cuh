// Every wait in the kernel goes through here, and none is endless.
#pragma once
#include "common/reduce.cuh"

// A warp that has looked MOST_LAPS times in vain never waits again. It runs to the end on whatever it finds, and raises
// the alarm there, so that the host throws the tokens away.
struct Patience {
  int most_laps = MOST_LAPS;

  // The lanes leave together, so the compiler knows that the warp is whole afterwards.
  template <class Condition>
  __device__ void wait_until(Condition holds) {
#pragma unroll 1
    for (int laps = 0; !__all_sync(ALL_LANES, holds()); ++laps) {
      if (laps >= most_laps) {
        most_laps = 0;
        break;
      }
    }
  }

  __device__ bool has_run_out() const {
    return most_laps == 0;
  }

  __device__ void report(unsigned* alarm) const {
    if (has_run_out()) {
      *alarm = 1;
    }
  }
};

// A pause, in cycles of the SM's clock. Pauses change nothing but the speed. They were tuned on an H100, so the
// portable form leaves them out.
struct Timer {
  unsigned started = 0;

  __device__ void restart() {
#if BULK
    started = clock();
#endif
  }

  __device__ void wait(unsigned cycles) const {
#if BULK
    while (unsigned(clock()) - started < cycles) {
    }
#endif
  }
};
