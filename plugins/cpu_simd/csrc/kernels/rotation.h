// Rotary embedding of one row, for the kernels that contain it. Both functions write 2 * pairs features.
#pragma once

#include "kernels/kernel.h"

namespace kc {
namespace {

// Feature i is paired with feature i + pairs.
template <class In, class Table, class Out>
KC_INLINE inline void rotate_halves(const In* x, const Table* cos, const Table* sin, Out* out, int64_t pairs) {
  for_each_vector(pairs, [=](int64_t i, auto lanes) KC_INLINE {
    const F32 c = load(cos + i, lanes), s = load(sin + i, lanes);
    const F32 first = load(x + i, lanes), second = load(x + pairs + i, lanes);
    store(out + i, mul_add(first, c, -(second * s)), lanes);
    store(out + pairs + i, mul_add(second, c, first * s), lanes);
  });
}

// Feature 2i is paired with feature 2i + 1.
template <class In, class Table, class Out>
KC_INLINE inline void rotate_neighbours(const In* x, const Table* cos, const Table* sin, Out* out, int64_t pairs) {
  for_each_vector(pairs, [=](int64_t i, auto table_lanes) KC_INLINE {
    const F32 c = load(cos + i, table_lanes), s = load(sin + i, table_lanes);
    // A vector of angles serves two vectors of features.
    for_each_vector(2 * smaller(kLanes, pairs - i), [=](int64_t j, auto lanes) KC_INLINE {
      const F32 v = load(x + 2 * i + j, lanes);
      const F32 cosines = j ? zip_high(c, c) : zip_low(c, c), sines = j ? zip_high(-s, s) : zip_low(-s, s);
      store(out + 2 * i + j, mul_add(v, cosines, swap_pairs(v) * sines), lanes);
    });
  });
}

}  // namespace
}  // namespace kc
