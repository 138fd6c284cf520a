// A ring buffer in shared memory. The producer warp fills its slots, and the consumer warps empty them in the same
// order. No weight depends on any activation, so the producer runs as far ahead as the ring allows: across stages,
// layers and tokens. Memory stays busy while the blocks wait for each other.
#pragma once
#include "common/mbarrier.cuh"
#include "common/streaming.cuh"
#include "megakernel/shape.cuh"
#include "megakernel/spin.cuh"

// A slot holds a tile of weights, or the keys or the values of one head at KEYS positions.
// A tile's last four segments start at SLOT_HALF, which puts them in other banks.
constexpr int SLOT_HALF = 64 * ceil_div(4 * SEGMENT(HEAD_BITS), 64) + 32;
constexpr int SLOT_LENGTH = larger(2 * SLOT_HALF, (D * KEYS));

struct Slots {
  alignas(128) half data[SLOTS][SLOT_LENGTH];
  MBarrier full[SLOTS];
  MBarrier empty[SLOTS];

  __device__ void init() {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].init(BULK ? 1 : 32);
      empty[slot].init(CONSUMERS);
    }
  }
};

struct RingReader {
  Slots& slots;
  Turn<SLOTS> next;

  // Waits for the next COUNT slots, and calls `read` with the number and the data of each. Then they are free again.
  template <int COUNT, class Read>
  __device__ void take(Read read, SpinLimit& spin) {
    Turn<SLOTS> taken[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      taken[i] = next;
      next.advance();
    }
    spin.wait_until([&] {
      bool full = true;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        full &= slots.full[taken[i].slot].has_ended(taken[i].parity);
      }
      return full;
    });
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      read(i, slots.data[taken[i].slot]);
    }
    __syncwarp();  // every lane has read the slots before one lane says so
    if (lane() == 0) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        slots.empty[taken[i].slot].arrive();
      }
    }
  }
};

#if BULK
// Hopper's TMA moves kilobytes for one instruction, and counts the bytes at the barrier. Unless `keep_in_l2` is set,
// they are the first that L2 evicts. The lane `issuer` gives the instruction.
__device__ inline void start_copies(half* target, const half* source, int count, MBarrier& full, bool keep_in_l2,
                                    int issuer = 0) {
  unsigned long long drop_first = evict_first();
  unsigned long long keep;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(keep));
  if (lane() == issuer && count > 0) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
        "l"(source), "r"(2 * count), "r"(shared_address(&full)), "l"(keep_in_l2 ? keep : drop_first)
        : "memory");
  }
}

__device__ inline void arrive_with(MBarrier& full, int count) {
  if (lane() == 0) {
    full.arrive_and_expect(2 * count);
  }
}
#else
// In the portable form, the producer's lanes copy 16 bytes at a time.
__device__ inline void start_copies(half* target, const half* source, int count, MBarrier&, bool) {
  for (int i = 8 * lane(); i < count; i += 8 * 32) {
    start_copy(target + i, source + i);
  }
}

__device__ inline void arrive_with(MBarrier& full, int) {
  full.arrive_after_copies();
}
#endif

// Too many copies would delay the mailboxes' loads and stores, which every block waits for. So only about IN_FLIGHT
// kilobytes are in flight at once, and a producer asks no faster than its share of DRAM's bandwidth.
// A quantized tile leaves part of its slot empty.
constexpr int SLOTS_IN_FLIGHT =
    smaller(larger(1024 * IN_FLIGHT / (2 * (BITS == 16 ? SLOT_LENGTH : 8 * SEGMENT(BITS))), 1), SLOTS);

struct RingWriter {
  Slots& slots;
  int cycles_a_kilobyte;
  SpinLimit spin;
  bool paced = true;
  Timer timer;
  int due = 0;  // the cycles that must pass between the last fill and the next
  Turn<SLOTS> next;
  Turn<SLOTS> oldest;
  int in_flight = 0;

  // Waits until the next slot is free and its time has come. `start` then starts copies of `count` halves into it.
  template <class Start>
  __device__ void fill(int count, Start start) {
    if (in_flight == SLOTS_IN_FLIGHT) {
      spin.wait_until([&] { return slots.full[oldest.slot].has_ended(oldest.parity); });
      oldest.advance();
      --in_flight;
    }
    spin.wait_until([&] { return slots.empty[next.slot].has_ended(next.parity ^ 1); });
    timer.wait(paced ? due : 0);
    timer.restart();
    due = 2 * count * cycles_a_kilobyte / 1024;
    if (!spin.has_timed_out()) {
      start(slots.data[next.slot], slots.full[next.slot]);
      arrive_with(slots.full[next.slot], count);
    }
    next.advance();
    ++in_flight;
  }

  // Of the `count` halves at `source`, up to `front` go to the start of the next slot, and up to `back` to its middle.
  __device__ void fill(const half* source, int count, int front, int back, bool keep_in_l2) {
    front = max(min(front, count), 0);
    back = max(min(back, count - front), 0);
    fill(front + back, [&](half* slot, MBarrier& full) {
      start_copies(slot, source, front, full, keep_in_l2);
      start_copies(slot + SLOT_HALF, source + front, back, full, keep_in_l2);
    });
  }
};
