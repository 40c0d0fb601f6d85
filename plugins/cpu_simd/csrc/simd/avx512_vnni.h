// AVX-512 with exact int8 dot products.
#pragma once

#include "simd/avx512.h"

namespace kc {
namespace {

// The left operand is stored ahead of time as DotLeft values, each an int8 plus kDotBias. The right one is int8 in
// memory: a DotRight holds as many of them as a vector holds DotLefts.
using DotLeft = uint8_t;
using DotRight = I32;
constexpr int kDotBias = 128;
constexpr int kRegisters = 32;

inline I32 expand(DotRight right) { return right; }

// Adds every product of a left value and an expanded right one to some lane of `sums`, without saturating.
inline I32 dot(I32 sums, I32 left, I32 right) {
  return (I32)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)left, (__m512i)right);
}

inline int32_t sum_lanes(I32 v) { return _mm512_reduce_add_epi32((__m512i)v); }

}  // namespace
}  // namespace kc
