// What every instruction set's header starts from. Its includer has defined KC_VECTOR_BYTES.
//
// Code in csrc/simd, csrc/kernels and csrc/shared is in an anonymous namespace or one named after its target, and calls
// no inline function of the standard library, so that one instruction set's code cannot be linked into another's.
#pragma once

#include <cstdint>

namespace kc {

// Element types, beside float.
struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

namespace {

typedef float F32 __attribute__((vector_size(KC_VECTOR_BYTES)));
typedef int32_t I32 __attribute__((vector_size(KC_VECTOR_BYTES)));
typedef uint32_t U32 __attribute__((vector_size(KC_VECTOR_BYTES)));
typedef float Quad __attribute__((vector_size(16)));
constexpr int kLanes = KC_VECTOR_BYTES / 4;

// Tensors made from buffers can have any alignment, so single elements are copied, not dereferenced.
template <class T>
inline T read_as(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
inline void write_as(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

inline F32 splat(float value) { return value - F32{}; }
inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

}  // namespace
}  // namespace kc
