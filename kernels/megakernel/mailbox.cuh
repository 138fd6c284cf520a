// A mailbox in global memory passes activations from the blocks that make them to the blocks that need them.
//
// The usual way is to store, fence, meet at a barrier, and load: three trips to L2. Here each 32-bit word carries its
// own flag, an epoch in its lowest two bits. So the sender stores, and the receiver loads until it sees the current
// epoch. A float keeps 22 of its 24 significant bits.
#pragma once
#include "common/pack.cuh"
#include "megakernel/spin.cuh"

constexpr unsigned EPOCH_BITS = 3;
constexpr int NO_INDEX = -1;

// "Relaxed at the scope of the GPU" means: straight to L2, and in no order with any other access.
__device__ inline void load_from_l2(Pack<4, unsigned>& words, const unsigned* source) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(source));
}

__device__ inline void load_from_l2(Pack<2, unsigned>& words, const unsigned* source) {
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(words.at[0]), "=r"(words.at[1]) : "l"(source));
}

// Polls the packs of words that one lane waits for. A pack whose index is NO_INDEX counts as arrived, and holds zeros.
template <int PACKS, int COUNT>
struct Poll {
  const unsigned* words;
  unsigned epoch;
  const int (&indices)[PACKS];
  Pack<COUNT, unsigned> seen[PACKS];

  template <class Box>
  __device__ Poll(const Box& box, const int (&indices)[PACKS])
      : words(box.words[box.buffer]), epoch(box.epoch), indices(indices) {
    for (int i = 0; i < PACKS * COUNT; ++i) {
      seen[i / COUNT].at[i % COUNT] = epoch;
    }
  }

  // All the loads are in flight at once.
  __device__ void load() {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      if (indices[p] != NO_INDEX) {
        load_from_l2(seen[p], words + indices[p]);
      }
    }
  }

  __device__ bool has_arrived() const {
    unsigned differences = 0;
#pragma unroll
    for (int i = 0; i < PACKS * COUNT; ++i) {
      differences |= seen[i / COUNT].at[i % COUNT] ^ epoch;
    }
    return (differences & EPOCH_BITS) == 0;
  }

  __device__ unsigned bits(int pack, int i) const {
    return seen[pack].at[i] & ~EPOCH_BITS;
  }

  __device__ float value(int pack, int i) const {
    return __uint_as_float(bits(pack, i));
  }
};

// The words are double-buffered, so a fast block never overwrites what a slow one has yet to read: to get two epochs
// ahead, it would need something that the slow one sends later. The host clears the words, and no epoch is 0.
template <int WORDS>
struct Mailbox {
  using Storage = unsigned[2][(WORDS + 31) / 32 * 32];  // whole cache lines
  Storage& words;
  int buffer = 0;
  unsigned epoch = 1;

  // Every warp that uses the mailbox calls this before each new use.
  __device__ void next_epoch() {
    buffer ^= 1;
    epoch = epoch == 3 ? 1 : epoch + 1;
  }

  __device__ void send_bits(int index, unsigned bits) const {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(&words[buffer][index]), "r"(bits & ~EPOCH_BITS | epoch));
  }

  __device__ void send(int index, float value) const {
    send_bits(index, __float_as_uint(value));
  }

  // Waits for a pack of words at each index.
  template <int PACKS, int COUNT, class Element>
  __device__ void receive(Pack<COUNT, Element> (&packs)[PACKS], const int (&indices)[PACKS], SpinLimit& spin) const {
    Poll<PACKS, COUNT> poll(*this, indices);
    spin.wait_until([&] {
      poll.load();
      return poll.has_arrived();
    });
#pragma unroll
    for (int i = 0; i < PACKS * COUNT; ++i) {
      unsigned bits = poll.bits(i / COUNT, i % COUNT);
      memcpy(&packs[i / COUNT].at[i % COUNT], &bits, sizeof(bits));
    }
  }
};
