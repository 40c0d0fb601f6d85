// AVX2 with FMA and F16C. portable.h says what each function does; avx512_vnni.h, the integer ones.
#pragma once

#include <immintrin.h>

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
inline F32 larger_or_second(F32 a, F32 b) { return _mm256_max_ps(a, b); }

inline F32 swap_pairs(F32 v) { return _mm256_permute_ps(v, 0xb1); }
inline F32 zip_low(F32 a, F32 b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
inline F32 zip_high(F32 a, F32 b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

inline U32 widen(U16 v) { return (U32)_mm256_cvtepu16_epi32(v); }
inline U16 narrow(U32 v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}
inline F32 from_half(U16 v) { return _mm256_cvtph_ps(v); }
inline U16 to_half(F32 v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

// Operands are widened to 16 bits, because the 8-bit multiply (maddubs) saturates at -128 and 127.
using DotLeft = int16_t;
using DotRight = __m128i;
constexpr int kDotBias = 0;
constexpr int kRegisters = 16;

inline I32 expand(DotRight right) { return (I32)_mm256_cvtepi8_epi16(right); }
inline I32 dot(I32 sums, I32 left, I32 right) { return sums + (I32)_mm256_madd_epi16((__m256i)left, (__m256i)right); }

inline int32_t sum_lanes(I32 v) {
  __m128i sums = _mm_add_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4e));
  return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xb1)));
}

}  // namespace
}  // namespace kc

#include "simd/copied_tails.h"
