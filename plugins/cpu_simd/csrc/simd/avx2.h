// AVX2 with FMA and F16C. portable.h says what each function does; avx512_vnni.h, the integer ones.
#pragma once

#include "simd/x86_intrinsics.h"

#define KC_VECTOR_BYTES 32
#include "simd/types.h"

namespace kc {
namespace {

using U16 = __m128i;

inline F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline float sum_lanes(F32 v) {
  const __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 quarter = half + _mm_movehl_ps(half, half);
  return quarter[0] + quarter[1];
}

inline Quad sum_each(F32 a, F32 b, F32 c, F32 d) {
  const F32 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const F32 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const F32 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

inline F32 swap_pairs(F32 v) { return _mm256_permute_ps(v, 0xb1); }
inline F32 zip_low(F32 a, F32 b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
inline F32 zip_high(F32 a, F32 b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

inline F32 zip_quads_low(F32 a, F32 b) { return (F32)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
inline F32 zip_quads_high(F32 a, F32 b) { return (F32)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }
template <class Source>
inline F32 read_quads(Source source) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(read_as<Quad>(source(0))), read_as<Quad>(source(1)), 1);
}

inline U32 widen(U16 v) { return (U32)_mm256_cvtepu16_epi32(v); }
inline U16 narrow(U32 v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}
inline F32 from_half(U16 v) { return _mm256_cvtph_ps(v); }
inline U16 to_half(F32 v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

// Faster forms of the defaults in defaults.h.
inline F32 max_of(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 min_of(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline float max_lanes(F32 v) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}
inline void stream(void* target, F32 v) { _mm256_stream_ps(static_cast<float*>(target), v); }
inline void stream(void* target, U16 v) { _mm_stream_si128(static_cast<__m128i*>(target), v); }

inline F32 from_bfloat(U16 v) {
  const U32 order = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff, 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  return (F32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(v), (__m256i)order);
}

// Rounds both vectors at once, in 16-bit lanes. The low half carries if it is above the tie, or at it under an odd
// high half. Only a NaN can overflow: the signed addition stops one sign, and the unsigned maximum restores the other.
inline F32 to_bfloats(F32 a, F32 b) {
  const U32 order = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a, 0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
  const __m256i x = _mm256_shuffle_epi8((__m256i)a, (__m256i)order);
  const __m256i y = _mm256_shuffle_epi8((__m256i)b, (__m256i)order);
  const __m256i low = _mm256_unpacklo_epi64(x, y), high = _mm256_unpackhi_epi64(x, y);
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(low, _mm256_andnot_si256(high, _mm256_set1_epi16(1))), 15);
  return (F32)_mm256_permute4x64_epi64(_mm256_max_epu16(_mm256_adds_epi16(high, carry), high), 0xd8);
}

constexpr int kRegisters = 16;

#define KC_HAS_DOT

// Keeps the compiler from regrouping a tile's integer sums, after which they no longer fit the registers.
inline U32 in_register(U32 v) {
  asm("" : "+x"(v));
  return v;
}

template <int Bits>
struct Dot;

// The 8-bit multiply (maddubs) would saturate, so operands have 16 bits: inputs 0 and 2 of a word, then 1 and 3.
// A code fills the low byte and a level the high one.
template <>
struct Dot<8> {
  static constexpr int kParts = 2, kUnit = 256;

  static uint32_t arrange(const int8_t* levels, int count, char* target) {
    const __m128i order = _mm_setr_epi8(-1, 0, -1, 2, -1, 1, -1, 3, -1, 4, -1, 6, -1, 5, -1, 7);
    __m128i own = _mm_setzero_si128();
    for (int k = 0; k < count; k += 8) {
      const __m128i words = _mm_shuffle_epi8(_mm_cvtsi64_si128(read_as<int64_t>(levels + k)), order);
      write_as(target + 2 * k, words);
      own = _mm_add_epi32(own, _mm_madd_epi16(words, _mm_srli_epi64(words, 32)));
    }
    return _mm_cvtsi128_si32(_mm_add_epi32(own, _mm_unpackhi_epi64(own, own)));
  }
  static int32_t start(int32_t sum) { return static_cast<int32_t>(-128u * kUnit * sum); }
  static U32 part(U32 codes, int index) {
    return index ? (U32)_mm256_srli_epi16((__m256i)codes, 8) : codes & 0x00ff00ff;
  }
  static U32 add(U32 sums, U32 codes, U32 levels) {
    return in_register(sums + (U32)_mm256_madd_epi16((__m256i)codes, (__m256i)levels));
  }
  static U32 finish(U32 sums) { return sums; }
};

// A lane holds two 16-bit sums, each of 16 products of at most 15 * 127.
template <>
struct Dot<4> {
  static constexpr int kParts = 2, kUnit = 1;

  static uint32_t arrange(const int8_t* levels, int count, char* target) {
    for (int k = 0; k < count; k += 8) __builtin_memcpy(target + k, levels + k, 8);
    return 0;
  }
  static int32_t start(int32_t sum) { return static_cast<uint16_t>(-8 * sum); }
  static U32 part(U32 codes, int index) { return codes >> 4 * index & 0x0f0f0f0f; }
  static U32 add(U32 sums, U32 codes, U32 levels) {
    return in_register((U32)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)levels)));
  }
  static U32 finish(U32 sums) { return (U32)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
};

constexpr bool kPairsProducts = true;

inline void write_low_bytes(int8_t* target, Quad a, Quad b) {
  const __m128i order = _mm_set1_epi32(0x0c080400);
  const __m128i bytes = _mm_unpacklo_epi32(_mm_shuffle_epi8((__m128i)a, order), _mm_shuffle_epi8((__m128i)b, order));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), bytes);
}

inline I32 read_levels(const int8_t* source) {
  return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(source)));
}

}  // namespace
}  // namespace kc

#include "simd/copied_tails.h"
