// The sum of a row's exponentials, for softmax and cross_entropy. A row is cut into segments that each have a peak of
// their own, so that a segment is still in the first cache for its second pass, and threads can share a long row.
#pragma once

#include "kernels/rows.h"
#include "simd/math.h"

namespace kc {
namespace {

constexpr int64_t kSegment = 2048;
constexpr double kExpWork = 6;
// Stands for the peak of values that are all -inf, whose exponentials are then zero and not NaN.
constexpr float kLowestPeak = -__FLT_MAX__;

// Some values' exponentials add up to sum * exp(peak). The sum is NaN if a value is NaN or +inf.
struct Mass {
  double peak, sum;
};

template <class In>
KC_INLINE inline float peak_of(const In* x, int64_t count) {
  F32 peaks[4];
  for (F32& peak : peaks) peak = splat(kLowestPeak);
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) peaks[j] = max_of(load(x + i + j * kLanes), peaks[j]);
  }
  for_each_vector(count - i, [&](int64_t j, auto lanes) KC_INLINE {
    peaks[0] = max_of(filled(load(x + i + j, lanes), lanes, kLowestPeak), peaks[0]);
  });
  return max_lanes(max_of(max_of(peaks[0], peaks[1]), max_of(peaks[2], peaks[3])));
}

// The mass of at most kSegment values. With kKeeps, exp(x - peak) goes to `kept`, in whole vectors. As many values at
// `upcoming` are prefetched.
template <bool kKeeps, class In>
KC_INTERLEAVED Mass exponentiate(const In* x, int64_t count, const In* upcoming, float* kept) {
  const float peak = peak_of(x, count);
  const auto term = [=](int64_t i, auto lanes) KC_INLINE {
    return filled(quick_exp(load(x + i, lanes) - peak), lanes, 0);
  };
  double total = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = smaller(count, i + 64 * kLanes);  // blocks are added in double
    F32 sum = {};
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      for (int64_t j = 0; j < 4 * kLanes; j += 64 / sizeof(In)) prefetch(upcoming, i + j);
      const F32 v[] = {term(i, Full{}), term(i + kLanes, Full{}), term(i + 2 * kLanes, Full{}),
                       term(i + 3 * kLanes, Full{})};
      for (int j = 0; kKeeps && j < 4; ++j) store(kept + i + j * kLanes, v[j]);
      sum += (v[0] + v[1]) + (v[2] + v[3]);
    }
    for_each_vector(end - i, [&](int64_t j, auto lanes) KC_INLINE {
      const F32 v = term(i + j, lanes);
      if (kKeeps) store(kept + i + j, v);
      sum += v;
    });
    total += sum_lanes(sum);
    i = end;
  }
  return {peak, total};
}

// What to prefetch during the segment at `first`: the next one, or the start of the next row.
template <class In>
const In* after_segment(const In* row, int64_t first, int64_t columns, const In* next_row) {
  return first + kSegment < columns ? row + smaller(first + kSegment, columns - kSegment) : next_row;
}

inline Mass combined(const Mass* parts, int64_t count) {
  Mass whole{parts[0].peak, 0};
  for (int64_t i = 1; i < count; ++i) whole.peak = max_of(whole.peak, parts[i].peak);
  for (int64_t i = 0; i < count; ++i) whole.sum += parts[i].sum * __builtin_exp(parts[i].peak - whole.peak);
  return whole;
}

// Threads share the rows, unless those are too few: then they share each row's segments.
struct Sharing {
  double rows_work, segments_work;

  Sharing(int64_t rows, int64_t columns) {
    const bool few = rows < 4 && columns >= 8 * kSegment;
    rows_work = few ? 0 : kExpWork * rows * columns;
    segments_work = few ? kExpWork * columns : 0;
  }

  // Calls body(segment, first column, columns in it).
  template <class Body>
  void for_each_segment(int64_t columns, Body body) const {
    parallel_for(ceil_div(columns, kSegment), segments_work, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t i = begin; i < end; ++i) body(i, i * kSegment, smaller(kSegment, columns - i * kSegment));
    });
  }
};

}  // namespace
}  // namespace kc
