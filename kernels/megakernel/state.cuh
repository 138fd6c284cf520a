// What the consumer and epilogue warps use in every stage: the grid's mailboxes, and the block's shared memory.
#pragma once
#include "megakernel/mailbox.cuh"
#include "megakernel/ring.cuh"
#include "megakernel/stopwatch.cuh"

// A tile of keys yields a partial result of attention: C weighted values, then each head's highest score and sum of
// weights.
constexpr int PARTIAL_WORDS = C + 4 * H;

using StreamMailbox = Mailbox<C>;
using QkvMailbox = Mailbox<3 * C>;
using PartialMailbox = Mailbox<ceil_div(CONTEXT, KEYS) * PARTIAL_WORDS>;
using HiddenMailbox = Mailbox<HIDDEN>;
using BestMailbox = Mailbox<2 * BLOCKS>;
using CutMailbox = Mailbox<2 * BLOCKS * CONSUMERS>;

struct alignas(16) Mailboxes {
  StreamMailbox::Storage stream;
  QkvMailbox::Storage qkv;
  PartialMailbox::Storage partials;
  HiddenMailbox::Storage hidden;
  BestMailbox::Storage bests;
  CutMailbox::Storage cuts;
};
static_assert(sizeof(Mailboxes) == MAILBOX_BYTES, "the host has set aside another size");

constexpr int BAND_TILES = 4;         // a product's rows are finished in bands of this many tiles
constexpr int INPUT_STRIDE = C + 32;  // the padding puts neighbouring segments in other banks

// The consumer warps leave their partial results here. There are two buffers, which saves a barrier after each reading.
union alignas(16) Scratch {
  float2 moments[CONSUMERS + 1];          // layernorm
  float sums[CONSUMERS][8 * BAND_TILES];  // linear
  float partials[CONSUMERS][D + 4];       // attention
};

struct Shared {
  Slots slots;
  alignas(16) half inputs[MAX_SEGMENTS][INPUT_STRIDE];
  Scratch scratch[2];
  uint4 sampler_scratch[2][CONSUMERS];  // for sample.cuh, in which the epilogue warp takes no part
  float stream[OwnRows<C>::MAX_COUNT];  // this block's part of the residual stream
  float logits[OwnRows<VOCABULARY>::MAX_COUNT];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the ring has too many slots");

struct WarpState {
  Shared& shared;
  RingReader ring;
  Stopwatch stopwatch;
  bool is_epilogue;
  SpinLimit spin;
  int scratch_index = 0;
  Timer since_stage;
  int pause = 0;

  __device__ Scratch& next_scratch() {
    scratch_index ^= 1;
    return shared.scratch[scratch_index];
  }

  // Polling too early delays the very stores that it waits for. So each stage ends by saying how many cycles must pass
  // before the next stage's inputs can have arrived, and no warp polls sooner.
  __device__ void delay_next_poll(int cycles) {
    since_stage.restart();
    pause = cycles;
  }

  __device__ void wait_before_polling() const {
    since_stage.wait(pause);
  }
};

// A barrier for the consumer warps and the epilogue warp. The producer warp never joins one.
__device__ inline void sync_with_epilogue() {
  sync_some<1, 32 * (CONSUMERS + 1)>();
}

__device__ inline void sync_consumers() {
  sync_some<2, 32 * CONSUMERS>();
}
