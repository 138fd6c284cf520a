// What the workers have at hand in every stage: the grid's mailboxes, and the block's shared memory.
#pragma once
#include "megakernel/mailbox.cuh"
#include "megakernel/ring.cuh"
#include "megakernel/stopwatch.cuh"

// A tile of keys yields a part of the attention: C mixed values, then four words for each head's weight.
constexpr int PART_WORDS = C + 4 * H;

using StreamMail = Mailbox<C>;
using QkvMail = Mailbox<3 * C>;
using PartMail = Mailbox<parts_of(CONTEXT, KEYS) * PART_WORDS>;
using HiddenMail = Mailbox<HIDDEN>;
using VoteMail = Mailbox<WARPS * BLOCKS * 2>;

struct alignas(16) Mail {
  StreamMail::Storage stream;
  QkvMail::Storage qkv;
  HiddenMail::Storage hidden;
  VoteMail::Storage votes;
  PartMail::Storage parts;
};
static_assert(sizeof(Mail) == MAIL_BYTES, "the host has set aside another size");

constexpr int BAND = 64;  // a product's rows are finished so many at a time

// The tokens whose logits reach `logit`: how many they are, and their weight.
struct Cut {
  float logit;
  int count;
  float weight;
};

// Where the warps put their results together. Two boards take turns, which saves a barrier after each reading.
union Board {
  float2 moments[WARPS];      // layernorm
  float sums[WARPS][BAND];    // linear
  float parts[WARPS][D + 2];  // attention
  Cut cuts[WARPS];            // sample
};

struct Shared {
  Slots slots;
  alignas(16) half inputs[panels_of(HIDDEN) * C];
  alignas(16) Board boards[2];
  float stream[Share<C>::MOST];  // this block's part of the residual stream
  float logits[Share<VOCABULARY>::MOST];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the ring has too many slots");

struct Worker {
  Shared& shared;
  RingReader ring;
  Patience patience;
  Stopwatch stopwatch;
  int board = 0;

  __device__ Board& next_board() {
    board ^= 1;
    return shared.boards[board];
  }
};

__device__ inline void sync_workers() {
  sync_some<1, WORKERS>();
}
