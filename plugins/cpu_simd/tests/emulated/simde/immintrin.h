// Stands in for the compiler's header: AVX-512 over SIMDe, and plain loops for what SIMDe 0.7.4 lacks.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstdint>

namespace gaps {
namespace {

template <class T, int N>
struct Lanes {
  T at[N];
};

template <class To, class From>
inline To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

// Each lane as C++ converts it.
template <class Result, class To, class From, class Vector>
inline Result converted(Vector value) {
  constexpr int kCount = sizeof(Result) / sizeof(To);
  const auto given = as<Lanes<From, kCount>>(value);
  Lanes<To, kCount> result;
  for (int i = 0; i < kCount; ++i) result.at[i] = static_cast<To>(given.at[i]);
  return as<Result>(result);
}

// `function` on each half.
template <class Result, class Half, class Vector, class Function>
inline Result by_halves(Vector value, Function function) {
  const auto halves = as<Lanes<Half, 2>>(value);
  return as<Result>(Lanes<decltype(function(halves.at[0])), 2>{{function(halves.at[0]), function(halves.at[1])}});
}

// In the order of the compiler's own reductions: the upper half with the lower, again and again.
template <class T, class Vector, class Function>
inline T reduced(Vector value, Function function) {
  auto lanes = as<Lanes<T, sizeof(Vector) / sizeof(T)>>(value);
  for (int count = sizeof(Vector) / sizeof(T) / 2; count; count /= 2)
    for (int i = 0; i < count; ++i) lanes.at[i] = function(lanes.at[i + count], lanes.at[i]);
  return lanes.at[0];
}

// Masked lanes are not touched in memory.
template <int Bytes>
__attribute__((noinline)) void copy_masked(void* target, const void* source, uint64_t mask) {
  for (int i = 0; mask; ++i, mask >>= 1)
    if (mask & 1) __builtin_memcpy((char*)target + i * Bytes, (const char*)source + i * Bytes, Bytes);
}
template <class Vector, int Bytes>
inline Vector load_masked(uint64_t mask, const void* source) {
  Vector result = {};
  copy_masked<Bytes>(&result, source, mask);
  return result;
}
template <int Bytes, class Vector>
inline void store_masked(void* target, uint64_t mask, Vector value) {
  copy_masked<Bytes>(target, &value, mask);
}

// The instruction faults on an address that is not a multiple of 64.
inline void streamed(float* target, __m512 v) {
  if (reinterpret_cast<uintptr_t>(target) % 64) __builtin_trap();
  __builtin_memcpy(target, &v, sizeof v);
}

inline __m512 from_half(__m256i v) {
  return by_halves<__m512, __m128i>(v, [](__m128i half) { return _mm256_cvtph_ps(half); });
}
template <int Rounding>
inline __m256i to_half(__m512 v) {
  return by_halves<__m256i, __m256>(v, [](__m256 half) { return _mm256_cvtps_ph(half, Rounding); });
}
inline __m512i rounded(__m512 v) {
  return by_halves<__m512i, __m256>(v, [](__m256 half) { return _mm256_cvtps_epi32(half); });
}
template <int Order>
inline __m512 permuted(__m512 v) {
  return by_halves<__m512, __m256>(v, [](__m256 half) { return _mm256_permute_ps(half, Order); });
}
using Halves = Lanes<__m256, 2>;
template <int Order>
inline __m512 shuffled(__m512 a, __m512 b) {
  const Halves x = as<Halves>(a), y = as<Halves>(b);
  return as<__m512>(Halves{{_mm256_shuffle_ps(x.at[0], y.at[0], Order), _mm256_shuffle_ps(x.at[1], y.at[1], Order)}});
}
// SIMDe rounds the product, which the instruction does not.
inline __m512 fused(__m512 a, __m512 b, __m512 c) {
  const Halves x = as<Halves>(a), y = as<Halves>(b), z = as<Halves>(c);
  return as<__m512>(Halves{{_mm256_fmadd_ps(x.at[0], y.at[0], z.at[0]), _mm256_fmadd_ps(x.at[1], y.at[1], z.at[1])}});
}

constexpr auto add = [](auto a, auto b) { return a + b; };
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

}  // namespace
}  // namespace gaps

#undef _mm512_cvtps_ph
#undef _mm512_extractf32x8_ps
#undef _mm512_shuffle_ps
#undef _mm512_fmadd_ps
#undef _mm512_permute_ps
#undef _mm512_permutex2var_ps
#define _mm512_permutex2var_ps simde_mm512_permutex2var_ps  // its own macro splits an argument in braces
#define _mm512_stream_ps(target, v) gaps::streamed(target, v)
#define _mm512_cvtph_ps gaps::from_half
#define _mm512_cvtps_ph(v, rounding) gaps::to_half<rounding>(v)
#define _mm512_cvtps_epi32 gaps::rounded
#define _mm512_fmadd_ps gaps::fused
#define _mm512_permute_ps(v, order) gaps::permuted<order>(v)
#define _mm512_shuffle_ps(a, b, order) gaps::shuffled<order>(a, b)
#define _mm512_extractf32x8_ps(v, half) gaps::as<gaps::Halves>(v).at[half]
#define _mm512_cvtepi32_ps gaps::converted<__m512, float, int32_t>
#define _mm512_cvtepi8_epi32 gaps::converted<__m512i, int32_t, int8_t>
#define _mm512_cvtepu8_epi32 gaps::converted<__m512i, uint32_t, uint8_t>
#define _mm512_cvtepu16_epi32 gaps::converted<__m512i, uint32_t, uint16_t>
#define _mm512_cvtepi32_epi8 gaps::converted<__m128i, uint8_t, uint32_t>
#define _mm512_cvtepi32_epi16 gaps::converted<__m256i, uint16_t, uint32_t>
#define _mm512_reduce_add_ps(v) gaps::reduced<float>(v, gaps::add)
#define _mm512_reduce_max_ps(v) gaps::reduced<float>(v, gaps::larger)
#define _mm512_reduce_add_epi32(v) static_cast<int>(gaps::reduced<uint32_t>(v, gaps::add))
#define _mm512_maskz_loadu_epi8 gaps::load_masked<__m512i, 1>
#define _mm256_maskz_loadu_epi8 gaps::load_masked<__m256i, 1>
#define _mm_maskz_loadu_epi8 gaps::load_masked<__m128i, 1>
#define _mm512_mask_storeu_epi8 gaps::store_masked<1>
#define _mm256_mask_storeu_epi8 gaps::store_masked<1>
#define _mm_mask_storeu_epi8 gaps::store_masked<1>
