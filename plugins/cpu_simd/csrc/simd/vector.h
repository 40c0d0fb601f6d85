// Loads and stores of any float dtype as float32 vectors, over the header of the instruction set being compiled.
#pragma once

#include "simd/defaults.h"

// For lambdas in hot loops: one that is not inlined passes its vectors through memory.
#define KC_INLINE __attribute__((always_inline))

namespace kc {
namespace {

// How many elements an access covers: a whole vector, or its first `count`, fewer than all. The rest load as zero.
struct Full {};
struct Tail {
  int count;
};

template <class Vector, class T>
inline Vector read_vector(const T* source, Full) {
  return read_as<Vector>(source);
}
template <class Vector, class T>
inline Vector read_vector(const T* source, Tail tail) {
  return read_first<Vector>(source, tail.count * sizeof(T));
}
template <class Vector, class T>
inline void write_vector(T* target, Vector value, Full) {
  write_as(target, value);
}
template <class Vector, class T>
inline void write_vector(T* target, Vector value, Tail tail) {
  write_first(target, value, tail.count * sizeof(T));
}

// `v`, with `rest` in the lanes past a tail.
inline F32 filled(F32 v, Full, float) { return v; }
inline F32 filled(F32 v, Tail tail, float rest) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_as<I32>(kIndices) < tail.count ? v : splat(rest);
}

template <class Lanes = Full>
inline F32 load(const float* source, Lanes lanes = {}) {
  return read_vector<F32>(source, lanes);
}
template <class Lanes = Full>
inline F32 load(const BF16* source, Lanes lanes = {}) {
  return from_bfloat(read_vector<U16>(source, lanes));
}
template <class Lanes = Full>
inline F32 load(const F16* source, Lanes lanes = {}) {
  return from_half(read_vector<U16>(source, lanes));
}

template <class Lanes = Full>
inline void store(float* target, F32 v, Lanes lanes = {}) {
  write_vector(target, v, lanes);
}
template <class Lanes = Full>
inline void store(BF16* target, F32 v, Lanes lanes = {}) {
  write_vector(target, to_bfloat(v), lanes);
}
template <class Lanes = Full>
inline void store(F16* target, F32 v, Lanes lanes = {}) {
  write_vector(target, to_half(v), lanes);
}

template <class Vector>
inline void write_whole(void* target, Vector v, bool streamed) {
  streamed ? stream(target, v) : write_as(target, v);
}
inline void store_two(float* target, F32 a, F32 b, bool streamed) {
  write_whole(target, a, streamed);
  write_whole(target + kLanes, b, streamed);
}
inline void store_two(BF16* target, F32 a, F32 b, bool streamed) { write_whole(target, to_bfloats(a, b), streamed); }
inline void store_two(F16* target, F32 a, F32 b, bool streamed) {
  write_whole(target, to_half(a), streamed);
  write_whole(target + kLanes, to_half(b), streamed);
}

// A prefetch never faults, but each one into a page that is unmapped or untouched costs a walk of the page table.
template <class T>
inline void prefetch(const T* base, int64_t index) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + index * sizeof(T)));
}

// Calls body(index, lanes) for each vector of `count` elements, so that a loop and its tail are written once.
template <class Body>
KC_INLINE inline void for_each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Full{});
  if (i < count) body(i, Tail{static_cast<int>(count - i)});
}

// Writes value(index, lanes) for each vector of `count` elements; each value must come from arithmetic. `streaming`
// lets the stores bypass the caches, which saves reading the output first, but pays only for whole cache lines.
template <class T, class Value>
KC_INLINE inline void write_row(T* out, int64_t count, bool streaming, Value value) {
  const bool streamed =
      streaming && reinterpret_cast<uintptr_t>(out) % 64 == 0 && (count >= 1024 || count * sizeof(T) % 64 == 0);
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    store_two(out + i, value(i, Full{}), value(i + kLanes, Full{}), streamed);
  if (i + kLanes <= count) {
    store(out + i, value(i, Full{}));
    i += kLanes;
  }
  if (const Tail tail{static_cast<int>(count - i)}; tail.count) store(out + i, value(i, tail), tail);
}

// The sum of term(index, lanes) over `count` elements; a term must be zero in the lanes past a tail. Blocks are
// added in double, so the error does not grow with the length.
template <class Term>
KC_INLINE inline double sum_over(int64_t count, Term term) {
  constexpr int64_t kBlock = 256 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = smaller(count, i + kBlock);
    F32 sums[4] = {};
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sums[j] += term(i + j * kLanes, Full{});
    }
    for_each_vector(end - i, [&](int64_t j, auto lanes) KC_INLINE { sums[0] += term(i + j, lanes); });
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return total;
}

template <class From, class To>
inline void convert(const From* source, To* target, int64_t count) {
  for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE { store(target + i, load(source + i, lanes), lanes); });
}

}  // namespace
}  // namespace kc
