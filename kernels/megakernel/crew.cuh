// What the workers and the sender have at hand in every stage: the grid's mailboxes, and the block's shared memory.
#pragma once
#include "megakernel/mailbox.cuh"
#include "megakernel/ring.cuh"
#include "megakernel/stopwatch.cuh"

// A tile of keys yields a part of the attention: C mixed values, then each head's highest score and sum of weights.
constexpr int PART_WORDS = C + 4 * H;

using StreamMail = Mailbox<C>;
using QkvMail = Mailbox<3 * C>;
using PartMail = Mailbox<parts_of(CONTEXT, KEYS) * PART_WORDS>;
using HiddenMail = Mailbox<HIDDEN>;
using BestMail = Mailbox<2 * BLOCKS>;
using CutMail = Mailbox<2 * BLOCKS * WORKERS>;

struct alignas(16) Mail {
  StreamMail::Storage stream;
  QkvMail::Storage qkv;
  PartMail::Storage parts;
  HiddenMail::Storage hidden;
  BestMail::Storage bests;
  CutMail::Storage cuts;
};
static_assert(sizeof(Mail) == MAIL_BYTES, "the host has set aside another size");

constexpr int BAND_TILES = 4;       // a product's rows are finished so many tiles at a time
constexpr int INPUT_LINE = C + 32;  // the padding puts neighbouring lines in other banks

// Where the workers put their results together. Two boards take turns, which saves a barrier after each reading.
union alignas(16) Board {
  float2 moments[WORKERS + 1];          // layernorm
  float sums[WORKERS][8 * BAND_TILES];  // linear
  float parts[WORKERS][D + 4];          // attention
};

struct Shared {
  Slots slots;
  alignas(16) half inputs[MOST_LINES][INPUT_LINE];
  Board boards[2];
  uint4 ballots[2][WORKERS];     // the boards of sample.cuh, in which the sender has no part
  float stream[Share<C>::MOST];  // this block's part of the residual stream
  float logits[Share<VOCABULARY>::MOST];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the ring has too many slots");

struct Crew {
  Shared& shared;
  RingReader ring;
  Stopwatch stopwatch;
  bool is_sender;
  Patience patience;
  int board = 0;
  Timer since_stage;
  int pause = 0;

  __device__ Board& next_board() {
    board ^= 1;
    return shared.boards[board];
  }

  // Loads that come too early hold up the very stores that they wait for. So each stage ends by saying how many cycles
  // must pass before the next one's mail can be there, and no warp looks for it sooner.
  __device__ void expect_mail_in(int cycles) {
    since_stage.restart();
    pause = cycles;
  }

  __device__ void wait_for_mail_time() const {
    since_stage.wait(pause);
  }
};

__device__ inline void sync_crew() {
  sync_some<1, 32 * (WORKERS + 1)>();
}

__device__ inline void sync_workers() {
  sync_some<2, 32 * WORKERS>();
}
