// AVX-512 with exact int8 dot products. This header also shows what a target with KC_HAS_DOT must define.
#pragma once

#include "simd/avx512.h"

#define KC_HAS_DOT

namespace kc {
namespace {

// Products of codes (unsigned, in layout 1) with levels (int8). Sums may wrap on the way, as the result fits.
template <int Bits>
struct Dot {
  static constexpr int kParts = 8 / Bits;  // operands in a vector of codes; each meets four bytes of arranged levels
  static constexpr int kUnit = 1;          // a finished sum is the true one times this

  // Stores `count` levels, a multiple of 8. Returns the row's own products if kPairsProducts: see matmul/dots.h.
  static uint32_t arrange(const int8_t* levels, int count, char* target) {
    for (int k = 0; k < count; k += 8) __builtin_memcpy(target + k, levels + k, 8);
    return 0;
  }
  // Each lane's first value, given the sum of the levels: it takes out the offset of the codes.
  static int32_t start(int32_t sum) { return -(1 << (Bits - 1)) * sum; }
  static U32 part(U32 codes, int index) { return Bits == 8 ? codes : codes >> 4 * index & 0x0f0f0f0f; }
  // With 4 bits a sum may take 32 levels, none of them -128; with 8 bits, any 256.
  static U32 add(U32 sums, U32 codes, U32 levels) {
    return (U32)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)levels);
  }
  static U32 finish(U32 sums) { return sums; }
};

constexpr bool kPairsProducts = false;

// The lowest byte of each of the eight lanes.
inline void write_low_bytes(int8_t* target, Quad a, Quad b) {
  const __m128i order = _mm_set1_epi32(0x0c080400);
  const __m128i bytes = _mm_unpacklo_epi32(_mm_shuffle_epi8((__m128i)a, order), _mm_shuffle_epi8((__m128i)b, order));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), bytes);
}

// One int8 for each lane.
inline I32 read_levels(const int8_t* source) { return (I32)_mm512_cvtepi8_epi32(read_as<__m128i>(source)); }

}  // namespace
}  // namespace kc
