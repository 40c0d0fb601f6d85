// What every kernel file includes: the runtime, vectors, threading, dispatch on dtype, and KC_KERNEL.
//
// Large functions that several kernels call are in csrc/shared, and compiled once for each target. They are declared in
// namespace KC_TARGET or, if they use no integer dot products, in KC_FLOAT_TARGET: avx512_vnni borrows avx512's.
// The types of their parameters belong to no target, so any methods of theirs must be KC_INLINE.
#pragma once

#include "runtime/api.h"
#include "simd/vector.h"

// Declares the file's kernel. The parameters are the op's, in its order and with its defaults.
#define KC_KERNEL(op, parameters, run)     \
  extern const KernelDefinition KC_SYMBOL; \
  constexpr KernelDefinition KC_SYMBOL = {op, parameters, run}

namespace kc {
namespace {

template <class T>
T* take(Arena& arena, int64_t count) {
  return static_cast<T*>(arena.take(count, sizeof(T)));
}

// Calls body(begin, end, scratch) on ranges that cover [0, count). See run_ranges for `work`.
template <class Body>
void parallel_for(int64_t count, double work, const Body& body) {
  const RangeFunction function = [](const void* context, int64_t begin, int64_t end, Arena& scratch) {
    (*static_cast<const Body*>(context))(begin, end, scratch);
  };
  run_ranges(count, work, function, &body);
}

// Calls body with a value of the element type of `dtype`, which is one of kFloats.
template <class Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == kBF16) return body(BF16{});
  if (dtype == kF16) return body(F16{});
  return body(float{});
}

constexpr DType dtype_of(float) { return kF32; }
constexpr DType dtype_of(BF16) { return kBF16; }
constexpr DType dtype_of(F16) { return kF16; }

}  // namespace
}  // namespace kc
