// What a warp has at hand in every stage of a step over several tokens.
#pragma once
#include "megakernel/batch/mailbox.cuh"
#include "megakernel/ring.cuh"

constexpr int TOKENS = 8 * OCTETS;  // at most
static_assert(OCTETS <= 2 && D == 64 && KEYS == 16 * CONSUMERS && 4 * BLOCKS <= C, "the host should have refused this");

// In global memory. The host clears it once, and the number of tokens must then stay the same.
struct alignas(16) Mailboxes {
  unsigned stream[TOKENS * C];
  unsigned qkv[TOKENS * 3 * C];
  unsigned mixed[TOKENS * C / 2];
  unsigned hidden[TOKENS * HIDDEN / 2];
  unsigned steps;  // so far, which says what phase each mailbox is in
};
static_assert(sizeof(Mailboxes) == MAILBOX_BYTES, "the host has set aside another size");

// On Hopper the last warpgroup, of the epilogue warp and the producer, hands most of its registers to the consumers.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MOVES_REGISTERS 1
#include "common/wgmma.cuh"
#else
#define MOVES_REGISTERS 0
#endif
constexpr int SPARE_REGISTERS = MOVES_REGISTERS ? 160 : 108;  // of a consumer thread, for operands

constexpr int BAND_TILES = CONSUMERS / 2;  // a product's results are added up so many tiles at a time

struct Shared {
  Slots slots;
  float2 sums[2][CONSUMERS][OCTETS][BAND_TILES][32];  // two take turns, which saves a barrier after each reading
  float2 moments[CONSUMERS][TOKENS];
  alignas(8) float partials[CONSUMERS][D + 2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the ring has too many slots");

// One consumer warp.
struct Consumer {
  Shared& shared;
  RingReader ring;
  int tokens;
  SpinLimit spin;
  int turn = 0;
  Timer since_stage;
  int pause = 0;

  // Past the last token, the last repeats.
  __device__ int token_of_lane(int octet) const {
    return min(8 * octet + lane() / 4, tokens - 1);
  }

  // Loads that come too early hold up the very stores that they wait for.
  __device__ void expect_inputs_in(int cycles) {
    since_stage.restart();
    pause = cycles;
  }

  template <class Packs, class AddressOf>
  __device__ void receive(const BatchMailbox& mailbox, Packs& packs, AddressOf address_of) {
    since_stage.wait(pause);
    mailbox.receive(packs, address_of, spin);
  }
};

__device__ inline void sync_consumers() {
  sync_some<1, 32 * CONSUMERS>();
}

__device__ inline void sync_with_epilogue_warp() {
  sync_some<2, 32 * (CONSUMERS + 1)>();
}
