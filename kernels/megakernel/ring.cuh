// A ring of slots in shared memory. The loader fills them, and the workers empty them in the same order.
// No weight depends on any activation, so the loader runs as far ahead as the ring allows: across stages, layers and
// tokens. Memory stays busy while the workers wait for each other.
#pragma once
#include "common/copy.cuh"
#include "common/mbarrier.cuh"
#include "megakernel/patience.cuh"
#include "megakernel/shape.cuh"

// A slot holds one panel of a tile of weights, or the keys or the values of one head at KEYS positions.
constexpr int SLOT_ROW = C + 32;  // the padding puts neighbouring rows in other banks
constexpr int SLOT_HALVES = larger(8 * SLOT_ROW, KEYS* D);

struct Slots {
  alignas(128) half data[SLOTS][SLOT_HALVES];
  MBarrier full[SLOTS];
  MBarrier empty[SLOTS];

  __device__ void init() {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].init(BULK ? 1 : 32);
      empty[slot].init(WARPS);
    }
  }
};

// A place in the ring. Each barrier goes through one phase a lap.
struct Cursor {
  int slot = 0;
  int parity = 0;

  __device__ void advance() {
    if (++slot == SLOTS) {
      slot = 0;
      parity ^= 1;
    }
  }
};

struct RingReader {
  Slots& slots;
  Cursor next;

  __device__ const half* take(Patience& patience) {
    patience.wait_until([&] { return slots.full[next.slot].has_ended(next.parity); });
    return slots.data[next.slot];
  }

  __device__ void give_back() {
    __syncwarp();  // every lane has read the slot before one lane says so
    if (lane() == 0) {
      slots.empty[next.slot].arrive();
    }
    next.advance();
  }
};

// Rows in global memory. `stays` is whether they should stay in L2, or make way for others as soon as they are read.
struct Rows {
  const half* first;
  int count;
  int length;
  int stride;
  bool stays;
};

#if BULK
// Hopper's copy engine moves a whole row for one instruction, and counts the bytes at the barrier.
__device__ inline void start_copies(half* slot, const Rows& rows, MBarrier& full) {
  unsigned long long passing;
  unsigned long long staying;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(passing));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(staying));
  if (lane() == 0) {
    full.arrive_and_expect(2 * rows.count * rows.length);
    for (int row = 0; row < rows.count; ++row) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(slot + row * SLOT_ROW)),
          "l"(rows.first + row * rows.stride), "r"(2 * rows.length), "r"(shared_address(&full)),
          "l"(rows.stays ? staying : passing)
          : "memory");
    }
  }
  __syncwarp();
}
#else
// The portable form: the loader's lanes copy 16 bytes at a time.
__device__ inline void start_copies(half* slot, const Rows& rows, MBarrier& full) {
  for (int row = 0; row < rows.count; ++row) {
    for (int column = 8 * lane(); column < rows.length; column += 8 * 32) {
      start_copy(slot + row * SLOT_ROW + column, rows.first + row * rows.stride + column);
    }
  }
  full.arrive_after_copies();
}
#endif

// A burst of copies would queue up in front of the workers' mail, so at most IN_FLIGHT slots are on their way at once.
struct RingWriter {
  Slots& slots;
  Patience patience;
  Cursor next;
  Cursor oldest;
  int in_flight = 0;

  __device__ void fill(const Rows& rows) {
    if (in_flight == smaller(IN_FLIGHT, SLOTS)) {
      patience.wait_until([&] { return slots.full[oldest.slot].has_ended(oldest.parity); });
      oldest.advance();
      --in_flight;
    }
    patience.wait_until([&] { return slots.empty[next.slot].has_ended(next.parity ^ 1); });
    if (!patience.has_run_out()) {
      start_copies(slots.data[next.slot], rows, slots.full[next.slot]);
    }
    next.advance();
    ++in_flight;
  }
};
