// Elementary functions on vectors. Each keeps NaN, and has the right limits at both infinities.
#pragma once

#include "simd/vector.h"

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

// Relative error under 2e-7. Results below 3e-38 are zero, since subnormals are slow.
KC_INLINE inline F32 exp(F32 x) {
  constexpr float kLowest = -86.5f, kHighest = 89.f;
  constexpr float kRounder = 0x1.8p23f + 126;  // adding it leaves round(value) + 126 in the low bits
  // Comparisons let NaN through, where min and max instructions would drop it.
  const auto underflows = x < kLowest;
  x = underflows ? F32{} : x;
  x = x > kHighest ? splat(kHighest) : x;
  const F32 rounded = mul_add(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  // ln 2 is split so that the first product is exact.
  const F32 r = mul_add(n, splat(-1.42860682e-6f), mul_add(n, splat(-0x1.62e4p-1f), x));
  // The series of 2 e^r, times 2^(n - 1): 2^n itself overflows for n = 128.
  const F32 series = polynomial(r, 2.f, 2.f, 1.f, 2.f / 6, 2.f / 24, 2.f / 120, 2.f / 720, 2.f / 5040);
  return underflows ? F32{} : series * (F32)((U32)rounded << 23);
}

// Keeps its relative accuracy in the right tail, where 1 - erf(x) has none.
KC_INLINE inline F32 erfc(F32 x) {
  const F32 t = 1.f / mul_add(abs(x), splat(0.4f), splat(1.f));
  // A least-squares fit to erfc(x) exp(x^2) / t for x in [0, 10].
  const F32 fit = polynomial(t, 0.225637779f, 0.226379022f, 0.202370286f, 0.191413358f, 0.0846050531f,
                             0.0806829482f, 0.0905574411f, -0.143586889f, 0.0419410691f);
  const F32 tail = fit * t * exp(-x * x);
  return x < 0.f ? 2.f - tail : tail;
}

// Near zero these two use their Taylor series, since the subtraction from 1 would cancel.
KC_INLINE inline F32 erf(F32 x) {
  const F32 series = polynomial(x * x, 1.f, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320, 1.f / 9360);
  return abs(x) < 0.6f ? x * 1.12837917f * series : with_sign_of(x, 1.f - erfc(abs(x)));
}

KC_INLINE inline F32 tanh(F32 x) {
  const F32 series = polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
  return abs(x) < 0.4f ? x * series : with_sign_of(x, 1.f - 2.f / (exp(2.f * abs(x)) + 1.f));
}

}  // namespace
}  // namespace kc
