// Rotary embedding of one row, for the kernels that contain it. Both functions write 2 * pairs features.
#pragma once

#include "kernels/kernel.h"

namespace kc {
namespace {

// Feature i is paired with feature i + pairs.
template <class In, class Table, class Out>
KC_INLINE inline void rotate_halves(const In* x, const Table* cos, const Table* sin, Out* out, int64_t pairs,
                                    bool streaming = false) {
  write_row(out, pairs, streaming, [=](int64_t i, auto lanes) KC_INLINE {
    return mul_add(load(x + i, lanes), load(cos + i, lanes), -(load(x + pairs + i, lanes) * load(sin + i, lanes)));
  });
  write_row(out + pairs, pairs, streaming, [=](int64_t i, auto lanes) KC_INLINE {
    return mul_add(load(x + pairs + i, lanes), load(cos + i, lanes), load(x + i, lanes) * load(sin + i, lanes));
  });
}

// Feature 2i is paired with feature 2i + 1.
template <class In, class Table, class Out>
KC_INLINE inline void rotate_neighbours(const In* x, const Table* cos, const Table* sin, Out* out, int64_t pairs) {
  for_each_vector(pairs, [=](int64_t i, auto table_lanes) KC_INLINE {
    const F32 c = load(cos + i, table_lanes), s = load(sin + i, table_lanes);
    // A vector of angles serves two vectors of features.
    const auto rotated = [=](int64_t j, auto lanes) KC_INLINE {
      const F32 v = load(x + 2 * i + j, lanes);
      const F32 cosines = j ? zip_high(c, c) : zip_low(c, c), sines = j ? zip_high(-s, s) : zip_low(-s, s);
      return mul_add(v, cosines, swap_pairs(v) * sines);
    };
    if constexpr (__is_same(decltype(table_lanes), Full)) {
      store_two(out + 2 * i, rotated(0, Full{}), rotated(kLanes, Full{}), false);
    } else {
      const int count = 2 * table_lanes.count, whole = count < kLanes ? 0 : kLanes;
      if (whole) store(out + 2 * i, rotated(0, Full{}));
      if (const Tail tail{count - whole}; tail.count) store(out + 2 * i + whole, rotated(whole, tail), tail);
    }
  });
}

}  // namespace
}  // namespace kc
