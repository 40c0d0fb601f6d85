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

inline F32 swap_pairs(F32 v) { return vrev64q_f32(v); }
inline F32 zip_low(F32 a, F32 b) { return vzip1q_f32(a, b); }
inline F32 zip_high(F32 a, F32 b) { return vzip2q_f32(a, b); }

inline F32 zip_quads_low(F32 a, F32 b) { return zip_low(a, b); }
inline F32 zip_quads_high(F32 a, F32 b) { return zip_high(a, b); }
template <class Source>
inline F32 read_quads(Source source) {
  return read_as<F32>(source(0));
}

inline U32 widen(U16 v) { return vmovl_u16(v); }
inline U16 narrow(U32 v) { return vmovn_u32(v); }
inline F32 from_half(U16 v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
inline U16 to_half(F32 v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }

constexpr int kRegisters = 32;

#define KC_HAS_DOT

// avx512_vnni.h describes these. sdot multiplies signed by signed: an 8-bit code loses its offset with its top bit,
// and a 4-bit one fits as it is.
template <int Bits>
struct Dot {
  static constexpr int kParts = 8 / Bits, kUnit = 1;

  static uint32_t arrange(const int8_t* levels, int count, char* target) {
    for (int k = 0; k < count; k += 8) __builtin_memcpy(target + k, levels + k, 8);
    return 0;
  }
  static int32_t start(int32_t sum) { return Bits == 8 ? 0 : -8 * sum; }
  static U32 part(U32 codes, int index) {
    return Bits == 8 ? codes ^ 0x80808080 : index ? (U32)vshrq_n_u8((uint8x16_t)codes, 4) : codes & 0x0f0f0f0f;
  }
  static U32 add(U32 sums, U32 codes, U32 levels) {
    return (U32)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)levels);
  }
  static U32 finish(U32 sums) { return sums; }
};

constexpr bool kPairsProducts = false;

inline void write_low_bytes(int8_t* target, Quad a, Quad b) {
  vst1_s8(target, vmovn_s16(vuzp1q_s16((int16x8_t)a, (int16x8_t)b)));
}

inline I32 read_levels(const int8_t* source) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read_as<uint32_t>(source)))));
}

}  // namespace
}  // namespace kc

#include "simd/copied_tails.h"
