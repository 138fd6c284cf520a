// The mailboxes of a step over several tokens. Every block reads all of every token's activations, so their bytes
// count.
//
// New since ../mailbox.cuh: a word may hold halves, and the words lie in the order in which the receiving lanes
// want them. A mailbox is written whole each time, and only after every block has answered its last use. So it needs
// neither a second buffer nor clearing, and one bit of a word, its phase, tells new from old.
#pragma once
#include "common/pack.cuh"
#include "common/tensor_core.cuh"
#include "megakernel/shape.cuh"
#include "megakernel/spin.cuh"

// A 64-bit word is stored and loaded whole, so one phase bit serves all of it.
using Word = unsigned long long;

__device__ inline void load_words(Word (&words)[1], const unsigned* source) {
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(words[0]) : "l"(source));
}

__device__ inline void load_words(Word (&words)[2], const unsigned* source) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(words[0]), "=l"(words[1]) : "l"(source));
}

// a | b | c in one instruction. Left to itself, the compiler would test each operand's bit apart.
__device__ inline unsigned any_of(unsigned a, unsigned b, unsigned c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xfe;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

struct BatchMailbox {
  unsigned* words;
  unsigned phase;  // of its last use

  // Every warp that uses the mailbox calls this before each new use.
  __device__ void next_phase() {
    phase ^= 1;
  }

  __device__ void send(int index, unsigned low, unsigned high) const {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(words + index), "l"(Word(high) << 32 | low & ~1u | phase));
  }

  __device__ void send_floats(int index, float2 pair) const {
    send(index, __float_as_uint(pair.x), __float_as_uint(pair.y));
  }

  // A whole warp calls this, and each even lane sends its own pair and the next lane's. The first half gives its last
  // bit to the phase, so it is rounded to 10 significant bits beforehand.
  __device__ void send_halves(int index, float2 pair, bool exists) const {
    unsigned next = __shfl_xor_sync(ALL_LANES, pack_halves(pair.x, pair.y), 1);
    float large = __fmul_rn(pair.x, 16385.0f);
    if (exists && lane() % 2 == 0) {
      send(index, pack_halves(__fsub_rn(large, __fsub_rn(large, pair.x)), pair.y), next);
    }
  }

  // Waits for pack p of group g at address_of(g, p). Only a group that is late is asked for again.
  template <int GROUPS, int PACKS, int COUNT, class AddressOf>
  __device__ void receive(Pack<COUNT, unsigned> (&packs)[GROUPS][PACKS], AddressOf address_of, SpinLimit& spin) const {
    Word seen[GROUPS][PACKS][COUNT / 2];
    auto load = [&](int g) {
#pragma unroll
      for (int p = 0; p < PACKS; ++p) {
        load_words(seen[g][p], address_of(g, p));
      }
    };
    auto is_late = [&](int g) {
      unsigned late = 0;
#pragma unroll
      for (auto& pack : seen[g]) {
        late = any_of(late, unsigned(pack[0]) ^ phase, unsigned(pack[COUNT / 2 - 1]) ^ phase);
      }
      return late & 1;
    };
#pragma unroll
    for (int g = 0; g < GROUPS; ++g) {
      load(g);
    }
#pragma unroll
    for (int g = 0; g < GROUPS; ++g) {
      if (__any_sync(ALL_LANES, is_late(g))) {
        spin.wait_until([&] {
          load(g);
          return !is_late(g);
        });
      }
#pragma unroll
      for (int i = 0; i < PACKS * COUNT / 2; ++i) {
        Word word = seen[g][2 * i / COUNT][i % (COUNT / 2)] ^ phase;
        memcpy(&packs[g][2 * i / COUNT].at[2 * i % COUNT], &word, sizeof(word));
      }
    }
  }
};

// A chunk is 32 columns of 8 tokens. Lane 4 t + q wants columns 8 q to 8 q + 7 of token t, so a warp's loads are whole
// cache lines if the chunk lies in the order of the lanes: as one pack of halves each, or as two packs of floats.
template <int K>
__device__ inline int index_of_halves(unsigned token, unsigned column) {
  return (token / 8 * (K / 32) + column / 32) * 128 + token % 8 * 16 + column % 32 / 2;
}

__device__ inline int index_of_floats(unsigned token, unsigned column) {
  return (token / 8 * (C / 32) + column / 32) * 256 + column % 8 / 4 * 128 + token % 8 * 16 + column % 32 / 8 * 4 +
         column % 4;
}
