// Armv8.2 NEON with dot product. portable.h says what each function does.
#pragma once

#include <arm_neon.h>

#define KC_VECTOR_BYTES 16
#include "simd/types.h"

namespace kc {
namespace {

using U16 = uint16x4_t;

inline F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
inline float sum_lanes(F32 v) { return vaddvq_f32(v); }

inline Quad sum_each(F32 a, F32 b, F32 c, F32 d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }
inline F32 larger_or_second(F32 a, F32 b) { return a > b ? a : b; }

inline F32 swap_pairs(F32 v) { return vrev64q_f32(v); }
inline F32 zip_low(F32 a, F32 b) { return vzip1q_f32(a, b); }
inline F32 zip_high(F32 a, F32 b) { return vzip2q_f32(a, b); }

inline U32 widen(U16 v) { return vmovl_u16(v); }
inline U16 narrow(U32 v) { return vmovn_u32(v); }
inline F32 from_half(U16 v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
inline U16 to_half(F32 v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }

constexpr int kRegisters = 32;

}  // namespace
}  // namespace kc

#include "simd/copied_tails.h"
