// 128-bit vectors in the compiler's own vector extensions: SSE2 on x86-64, NEON on Arm, scalars elsewhere.
// This header also shows what the header of any instruction set must define.
#pragma once

#define KC_VECTOR_BYTES 16
#include "simd/types.h"

namespace kc {
namespace {

typedef uint16_t U16 __attribute__((vector_size(8)));

constexpr int kRegisters = 16;

#define KC_ROUNDS_PRODUCTS
inline F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }
inline float sum_lanes(F32 v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// The sums of four vectors' lanes.
inline Quad sum_each(F32 a, F32 b, F32 c, F32 d) {
  const F32 ab = F32{a[0], b[0], a[1], b[1]} + F32{a[2], b[2], a[3], b[3]};
  const F32 cd = F32{c[0], d[0], c[1], d[1]} + F32{c[2], d[2], c[3], d[3]};
  return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

// Lanes (1, 0, 3, 2, ...), (a0, b0, a1, b1, ...), and the same from the upper halves.
inline F32 swap_pairs(F32 v) { return F32{v[1], v[0], v[3], v[2]}; }
inline F32 zip_low(F32 a, F32 b) { return F32{a[0], b[0], a[1], b[1]}; }
inline F32 zip_high(F32 a, F32 b) { return F32{a[2], b[2], a[3], b[3]}; }

// A vector is made of quads, of four lanes each. These zip within each quad, and read quad i from source(i).
inline F32 zip_quads_low(F32 a, F32 b) { return zip_low(a, b); }
inline F32 zip_quads_high(F32 a, F32 b) { return zip_high(a, b); }
template <class Source>
inline F32 read_quads(Source source) {
  return read_as<F32>(source(0));
}

// Between packed 16-bit values and one per lane. Narrowing is given values that fit.
inline U32 widen(U16 v) { return __builtin_convertvector(v, U32); }
inline U16 narrow(U32 v) { return __builtin_convertvector(v, U16); }

inline F32 from_half_bits(U32 half) {
  const I32 magnitude = (I32)(half & 0x7fff);
  const I32 normal = (magnitude << 13) + (112 << 23);  // 112 is the difference of the exponents' biases
  const I32 subnormal = (I32)(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  const I32 bits = magnitude < 0x400 ? subnormal : magnitude >= 0x7c00 ? normal | 0x7f800000 : normal;
  return (F32)((U32)bits | (half & 0x8000) << 16);
}

inline F32 from_half(U16 v) { return from_half_bits(widen(v)); }

// Rounds to nearest, ties to even.
inline U16 to_half(F32 v) {
  const U32 bits = (U32)v & 0x7fffffff;
  const F32 magnitude = (F32)bits;
  const U32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const U32 subnormal = (U32)(magnitude + 0.5f) & 0x7ff;  // floats near 0.5 are 2^-24 apart, as subnormal halves are
  const U32 special = magnitude == magnitude ? U32{} + 0x7c00 : U32{} + 0x7e00;
  const U32 half = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return narrow(half | ((U32)v >> 16 & 0x8000));
}

}  // namespace
}  // namespace kc

#include "simd/copied_tails.h"
