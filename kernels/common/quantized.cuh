// Weights of 8 or 4 bits. A weight is a whole number, its code, times the scale of its group of 32 adjacent weights:
//   8 bits: scale * (code - 128)        4 bits: scale * code + offset
// A row is one or more strips. A strip holds its codes, then its groups' factors, and is padded to 16 bytes.
#pragma once
#include "common/basics.cuh"

constexpr int GROUP = 32;

template <int CODE_BITS>
struct Format;

// A word holds four codes, in order.
template <>
struct Format<8> {
  static constexpr int ZERO = 128;  // the code of a weight that is 0, or else of one that is the offset
  using Eight = uint2;

  struct Factors {
    half scale;

    __device__ half offset() const {
      return __ushort_as_half(0);
    }
  };

  // The lowest bit of a word's code i.
  __device__ static constexpr int place(int i) {
    return 8 * i;
  }
};

// A word holds eight codes: the even ones in its lower half, and the odd ones in its upper half.
template <>
struct Format<4> {
  static constexpr int ZERO = 0;
  using Eight = unsigned;

  struct alignas(4) Factors {
    half scale;
    half lowest;

    __device__ half offset() const {
      return lowest;
    }
  };

  __device__ static constexpr int place(int i) {
    return 4 * (i / 2) + 16 * (i % 2);
  }
};

// A row of K weights, in STRIP_COUNT strips.
template <int CODE_BITS, int K, int STRIP_COUNT = 1>
struct alignas(16) QuantizedRow {
  using Factors = typename Format<CODE_BITS>::Factors;
  using Eight = typename Format<CODE_BITS>::Eight;
  static constexpr int PER_WORD = 32 / CODE_BITS;
  static constexpr int LENGTH = K / STRIP_COUNT;
  static constexpr int GROUPS = (LENGTH + GROUP - 1) / GROUP;

  struct alignas(16) Strip {
    unsigned words[GROUPS * GROUP / PER_WORD];
    Factors factors[GROUPS];
  } strips[STRIP_COUNT];

  // With a single strip there is no division, and the addresses of an unrolled loop differ by constants.
  __device__ static unsigned strip_of(unsigned k) {
    return STRIP_COUNT == 1 ? 0 : k / LENGTH;
  }

  // The codes from weight k on, as one word or several.
  template <class Words = unsigned>
  __device__ Words codes(unsigned k) const {
    unsigned strip = strip_of(k);
    return *reinterpret_cast<const Words*>(&strips[strip].words[(k - strip * LENGTH) / PER_WORD]);
  }

  __device__ Factors factors(unsigned k) const {
    unsigned strip = strip_of(k);
    return strips[strip].factors[(k - strip * LENGTH) / GROUP];
  }

  // Weight k, the plain way.
  __device__ float operator[](unsigned k) const {
    int code = codes(k) >> Format<CODE_BITS>::place(k % PER_WORD) & (1 << CODE_BITS) - 1;
    Factors of_group = factors(k);
    return float(of_group.scale) * float(code - Format<CODE_BITS>::ZERO) + float(of_group.offset());
  }
};

// a & b | c in one instruction; 0xea is its truth table. The compiler would take two where b and c are constants.
__device__ inline unsigned and_or(unsigned a, unsigned b, unsigned c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The bit trick, for halves. Between 1024 and 2048 they lie 1 apart, so the half 0x6400, which is 1024, with a code in
// its low bits is 1024 + code. A subtraction then converts two codes at once, and exactly.
constexpr unsigned TWICE_1024 = 0x64006400;

template <int CODE_BITS>
__device__ inline unsigned to_weights(unsigned spliced, typename Format<CODE_BITS>::Factors factors) {
  unsigned zero = TWICE_1024 + 0x10001 * Format<CODE_BITS>::ZERO;
  half2 codes = __hsub2(reinterpret_cast<half2&>(spliced), reinterpret_cast<half2&>(zero));
  half2 weights = __hfma2(codes, __half2half2(factors.scale), __half2half2(factors.offset()));
  return reinterpret_cast<unsigned&>(weights);
}

// Eight adjacent weights, as halves. __byte_perm picks any four of its operands' eight bytes, in one instruction.
__device__ inline uint4 to_halves(uint2 codes, Format<8>::Factors factors) {
  auto pair = [&](unsigned word, int picks) { return to_weights<8>(__byte_perm(word, TWICE_1024, picks), factors); };
  return {pair(codes.x, 0x5150), pair(codes.x, 0x5352), pair(codes.y, 0x5150), pair(codes.y, 0x5352)};
}

// Neighbours lie 16 bits apart, so one mask takes two.
__device__ inline uint4 to_halves(unsigned codes, Format<4>::Factors factors) {
  auto pair = [&](int i) { return to_weights<4>(and_or(codes >> 4 * i, 0x000f000f, TWICE_1024), factors); };
  return {pair(0), pair(1), pair(2), pair(3)};
}
