// Functions that the header of an instruction set may define, but need not: its own are chosen over these templates.
#pragma once

#include KC_TARGET_HEADER

namespace kc {
namespace {

// If either is NaN, the result is `b`.
template <class Vector>
inline Vector max_of(Vector a, Vector b) {
  return a > b ? a : b;
}
template <class Vector>
inline Vector min_of(Vector a, Vector b) {
  return a < b ? a : b;
}

// No lane may be NaN.
template <class Vector>
inline float max_lanes(Vector v) {
  float most = v[0];
  for (int lane = 1; lane < kLanes; ++lane) most = max_of<float>(most, v[lane]);
  return most;
}

// An aligned store that need not pass through the caches.
template <class Vector>
inline void stream(void* target, Vector v) {
  write_as(target, v);
}

template <class Halves>
inline F32 from_bfloat(Halves v) {
  return (F32)(widen(v) << 16);
}

// Rounds to nearest, ties to even. NaN is set apart because the carry could turn it into an infinity or a zero.
inline U16 to_bfloat(F32 v) {
  const U32 bits = (U32)v;
  return narrow((v == v ? bits + 0x7fff + (bits >> 16 & 1) : U32{} + 0x7fc00000) >> 16);
}

// The bits of a's values and then b's, rounded. A NaN must be a quiet one, as every result of arithmetic is.
template <class Vector>
inline F32 to_bfloats(Vector a, Vector b) {
  const U16 halves[] = {to_bfloat(a), to_bfloat(b)};
  return read_as<F32>(halves);
}

}  // namespace
}  // namespace kc
