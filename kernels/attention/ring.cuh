// A ring buffer in shared memory: one producer thread has the TMA fill its slots in turn, and a warpgroup uses each.
#pragma once
#include "common/mbarrier.cuh"

template <int SLOTS>
struct Ring {
  MBarrier full[SLOTS];   // the slot's tiles have landed
  MBarrier empty[SLOTS];  // all four warps have released it

  __device__ void init() {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].init(1);
      empty[slot].init(4);
    }
  }

  // The producer waits until the slot is released, and gets the barrier at which its copies arrive.
  __device__ MBarrier& claim(Turn<SLOTS> turn, int bytes) {
    empty[turn.slot].wait(turn.parity ^ 1);
    full[turn.slot].arrive_and_expect(bytes);
    return full[turn.slot];
  }

  // A consumer waits for the slot to be full, and gets its number.
  __device__ int wait(Turn<SLOTS> turn) {
    full[turn.slot].wait(turn.parity);
    return turn.slot;
  }

  // A consumer releases the slot, and moves on to the next.
  __device__ void release(Turn<SLOTS>& turn) {
    if (threadIdx.x % 32 == 0) {
      empty[turn.slot].arrive();
    }
    turn.advance();
  }
};
