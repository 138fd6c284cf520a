// Spin loops. Every wait in the kernel has a limit, so that the kernel cannot hang.
#pragma once
#include "common/reduce.cuh"

// A warp that has polled MOST_LAPS times in vain never waits again. It runs to the end on whatever it finds, and sets
// the `timed_out` flag there, so that the host discards the tokens.
struct SpinLimit {
  int max_spins = MOST_LAPS;

  // The lanes leave the loop together, so the compiler knows that the warp is converged afterwards.
  template <class Condition>
  __device__ void wait_until(Condition holds) {
#pragma unroll 1
    for (int spins = 0; !__all_sync(ALL_LANES, holds()); ++spins) {
      if (spins >= max_spins) {
        max_spins = 0;
        break;
      }
    }
  }

  __device__ bool has_timed_out() const {
    return max_spins == 0;
  }

  __device__ void report(unsigned* timed_out) const {
    if (has_timed_out()) {
      *timed_out = 1;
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
