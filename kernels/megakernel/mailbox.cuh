// How activations pass from the blocks that make them to the blocks that need them.
//
// The usual way is to store, fence, meet at a barrier, and load: three trips to L2. Here each 32-bit word says by
// itself whether it is new, because its lowest two bits hold an epoch. So the sender stores, the receiver loads until
// it sees the epoch, and that is all. A float keeps 22 of its 24 significant bits.
#pragma once
#include "common/pack.cuh"
#include "megakernel/patience.cuh"

constexpr unsigned EPOCH_BITS = 3;
constexpr int NOWHERE = -1;

// "Relaxed at the scope of the GPU" means: straight to L2, and in no order with any other access.
__device__ inline void load_from_l2(Pack<4, unsigned>& words, const unsigned* source) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(source));
}

__device__ inline void load_from_l2(Pack<2, unsigned>& words, const unsigned* source) {
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(words.at[0]), "=r"(words.at[1]) : "l"(source));
}

// The packs of words that one lane waits for. One whose index is NOWHERE has come already, and holds zeros.
template <int PACKS, int COUNT>
struct Letters {
  const unsigned* words;
  unsigned epoch;
  const int (&indices)[PACKS];
  Pack<COUNT, unsigned> seen[PACKS];

  template <class Box>
  __device__ Letters(const Box& box, const int (&indices)[PACKS])
      : words(box.words[box.side]), epoch(box.epoch), indices(indices) {
    for (int i = 0; i < PACKS * COUNT; ++i) {
      seen[i / COUNT].at[i % COUNT] = epoch;
    }
  }

  // All the loads are in flight at once.
  __device__ void look() {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      if (indices[p] != NOWHERE) {
        load_from_l2(seen[p], words + indices[p]);
      }
    }
  }

  __device__ bool have_come() const {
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

// Two sets of words take turns, so a fast block never overwrites what a slow one has yet to read: to get two turns
// ahead, it would have needed something that the slow one sends later. The host clears the words, and no epoch is 0.
template <int WORDS>
struct Mailbox {
  using Storage = unsigned[2][(WORDS + 31) / 32 * 32];  // whole cache lines
  Storage& words;
  int side = 0;
  unsigned epoch = 1;

  // Every warp that uses the mailbox calls this before each new use.
  __device__ void next_turn() {
    side ^= 1;
    epoch = epoch == 3 ? 1 : epoch + 1;
  }

  __device__ void send_bits(int index, unsigned bits) const {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(&words[side][index]), "r"(bits & ~EPOCH_BITS | epoch));
  }

  __device__ void send(int index, float value) const {
    send_bits(index, __float_as_uint(value));
  }

  // Waits for a pack of words at each index.
  template <int PACKS, int COUNT, class Element>
  __device__ void receive(Pack<COUNT, Element> (&packs)[PACKS], const int (&indices)[PACKS], Patience& patience) const {
    Letters<PACKS, COUNT> letters(*this, indices);
    patience.wait_until([&] {
      letters.look();
      return letters.have_come();
    });
#pragma unroll
    for (int i = 0; i < PACKS * COUNT; ++i) {
      unsigned bits = letters.bits(i / COUNT, i % COUNT);
      memcpy(&packs[i / COUNT].at[i % COUNT], &bits, sizeof(bits));
    }
  }
};
