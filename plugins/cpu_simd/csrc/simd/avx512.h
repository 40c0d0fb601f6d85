// AVX-512 F, BW, DQ and VL. portable.h and copied_tails.h say what each function does.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include "simd/x86_intrinsics.h"
#pragma GCC diagnostic pop

#define KC_VECTOR_BYTES 64
#include "simd/types.h"

namespace kc {
namespace {

using U16 = __m256i;

constexpr int kRegisters = 32;

inline F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum_lanes(F32 v) { return _mm512_reduce_add_ps(v); }

inline Quad sum_each(F32 a, F32 b, F32 c, F32 d) {
  const F32 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const F32 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const F32 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

inline F32 swap_pairs(F32 v) { return _mm512_permute_ps(v, 0xb1); }
inline F32 zip_low(F32 a, F32 b) {
  return _mm512_permutex2var_ps(a, (__m512i)I32{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, b);
}
inline F32 zip_high(F32 a, F32 b) {
  return _mm512_permutex2var_ps(a, (__m512i)I32{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}, b);
}

inline F32 zip_quads_low(F32 a, F32 b) { return _mm512_unpacklo_ps(a, b); }
inline F32 zip_quads_high(F32 a, F32 b) { return _mm512_unpackhi_ps(a, b); }
template <class Source>
inline F32 read_quads(Source source) {
  const F32 two = _mm512_insertf32x4(_mm512_castps128_ps512(read_as<Quad>(source(0))), read_as<Quad>(source(1)), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(two, read_as<Quad>(source(2)), 2), read_as<Quad>(source(3)), 3);
}

inline U32 widen(U16 v) { return (U32)_mm512_cvtepu16_epi32(v); }
inline U16 narrow(U32 v) { return _mm512_cvtepi32_epi16((__m512i)v); }
inline F32 from_half(U16 v) { return _mm512_cvtph_ps(v); }
inline U16 to_half(F32 v) { return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

// Faster forms of the defaults in defaults.h. avx2.h explains the rounding.
inline F32 max_of(F32 a, F32 b) { return _mm512_max_ps(a, b); }
inline F32 min_of(F32 a, F32 b) { return _mm512_min_ps(a, b); }
inline float max_lanes(F32 v) { return _mm512_reduce_max_ps(v); }
inline void stream(void* target, F32 v) { _mm512_stream_ps(static_cast<float*>(target), v); }
inline void stream(void* target, U16 v) { _mm256_stream_si256(static_cast<__m256i*>(target), v); }

inline F32 to_bfloats(F32 a, F32 b) {
  const __m512i split = _mm512_set4_epi32(0x0f0e0b0a, 0x07060302, 0x0d0c0908, 0x05040100);
  const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
  const __m512i x = _mm512_shuffle_epi8((__m512i)a, split), y = _mm512_shuffle_epi8((__m512i)b, split);
  const __m512i low = _mm512_unpacklo_epi64(x, y), high = _mm512_unpackhi_epi64(x, y);
  const __m512i carry = _mm512_srli_epi16(_mm512_subs_epu16(low, _mm512_andnot_si512(high, _mm512_set1_epi16(1))), 15);
  return (F32)_mm512_permutexvar_epi64(order, _mm512_max_epu16(_mm512_adds_epi16(high, carry), high));
}

template <class Vector>
inline Vector read_first(const void* source, int bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(Vector) == 64)
    return (Vector)_mm512_maskz_loadu_epi8(mask, source);
  else
    return (Vector)_mm256_maskz_loadu_epi8(static_cast<uint32_t>(mask), source);
}

template <class Vector>
inline void write_first(void* target, Vector value, int bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(Vector) == 64)
    _mm512_mask_storeu_epi8(target, mask, (__m512i)value);
  else
    _mm256_mask_storeu_epi8(target, static_cast<uint32_t>(mask), (__m256i)value);
}

}  // namespace
}  // namespace kc
