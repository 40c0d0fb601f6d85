// Elementary functions on vectors. Unless noted, each keeps NaN and has the right limits at both infinities.
#pragma once

#include "simd/vector.h"

// For a function whose loop is a long chain of dependent steps: GCC then interleaves the chains of an unrolled loop,
// which on x86 it otherwise leaves to a scheduler that cannot see far enough.
#ifdef __clang__
#define KC_INTERLEAVED __attribute__((noinline))
#else
#define KC_INTERLEAVED __attribute__((noinline, flatten, optimize("schedule-insns", "sched-pressure")))
#endif

namespace kc {
namespace {

inline F32 abs(F32 x) { return (F32)((U32)x & 0x7fffffff); }
inline F32 with_sign_of(F32 x, F32 magnitude) { return (F32)((U32)magnitude | ((U32)x & 0x80000000)); }

// The lowest power's coefficient comes first.
template <class... Rest>
KC_INLINE inline F32 polynomial(F32 x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(first);
  else
    return mul_add(polynomial(x, rest...), x, splat(first));
}

// Adding it to a value leaves round(value) + 126 in the low bits. Shifted into the exponent, those are 2^(n - 1):
// 2^n itself overflows for n = 128. For n = -126 they are zero.
constexpr float kExponentRounder = 0x1.8p23f + 126;
constexpr float kLog2e = 1.44269504f;

// Relative error under 2e-7. Results below 2e-38 are zero, since subnormals are slow.
KC_INLINE inline F32 exp(F32 x) {
  x = min_of(splat(89.f), max_of(splat(-87.3f), x));
  const F32 rounded = mul_add(x, splat(kLog2e), splat(kExponentRounder)), n = rounded - kExponentRounder;
  // ln 2 is split so that the first product is exact.
  const F32 r = mul_add(n, splat(-1.42860682e-6f), mul_add(n, splat(-0x1.62e4p-1f), x));
  const F32 twice = polynomial(r, 2.f, 2.f, 1.f, 2.f / 6, 2.f / 24, 2.f / 120, 2.f / 720, 2.f / 5040);
  return twice * (F32)((U32)rounded << 23);
}

// 2^(n + r), from n + kExponentRounder and r in [-1/2, 1/2], by a minimax fit that is exact at r = 0.
KC_INLINE inline F32 power_of_two(F32 rounded, F32 r) {
  const F32 twice = polynomial(r, 2.f, 1.38629396f, 0.48044484f, 0.111014675f, 0.019343036f, 0.00265294851f);
  return twice * (F32)((U32)rounded << 23);
}

// exp for x up to 89, in two thirds of the steps. Its relative error is under 3e-7 + 6e-8 abs(x).
KC_INLINE inline F32 quick_exp(F32 x) {
  x = max_of(splat(-87.3f), x);
  const F32 rounded = mul_add(x, splat(kLog2e), splat(kExponentRounder));
#ifdef KC_ROUNDS_PRODUCTS
  // Rounding x log2(e) would cost the remainder its low bits, so whole multiples of ln 2 come off first, in two parts.
  const F32 whole = rounded - kExponentRounder;
  return power_of_two(rounded, (x - whole * 0.693359375f + whole * 2.12194440e-4f) * kLog2e);
#else
  return power_of_two(rounded, mul_add(x, splat(kLog2e), kExponentRounder - rounded));
#endif
}

// The normal distribution's share below x, within 3e-7. This one does not keep NaN.
KC_INLINE inline F32 normal_cdf(F32 x) {
  // A minimax fit to the base-2 logarithm of the tail beyond |x|. At 12.25 it is -126, which gives zero.
  const F32 power = polynomial(min_of(abs(x), splat(12.25f)), -1.f, -1.15111685f, -0.45908278f, -0.052926655f,
                               0.00772397496f, -0.00064773263f, 1.77518347e-05f);
  const F32 rounded = power + kExponentRounder, tail = power_of_two(rounded, power - (rounded - kExponentRounder));
  return (I32)x < 0 ? tail : 1.f - tail;
}

// Near zero it uses its Taylor series, since the subtraction from 1 would cancel.
KC_INLINE inline F32 tanh(F32 x) {
  const F32 series = polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
  return abs(x) < 0.4f ? x * series : with_sign_of(x, 1.f - 2.f / (exp(2.f * abs(x)) + 1.f));
}

}  // namespace
}  // namespace kc
