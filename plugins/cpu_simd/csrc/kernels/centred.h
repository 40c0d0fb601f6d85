// Layer normalization of one row, for the kernels that contain it.
#pragma once

#include "kernels/rows.h"

namespace kc {
namespace {

struct Moments {
  double mean, variance;
};

// Of x - centre, in one pass. The variance is sound only if the mean is no larger than the deviation.
template <class In, class Centre>
KC_INLINE inline Moments moments(const In* x, int64_t count, Centre centre) {
  constexpr int64_t kBlock = 256 * kLanes;  // blocks are added in double, so the error does not grow with the length
  double total = 0, total_square = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = smaller(count, i + kBlock);
    F32 sums[4] = {}, squares[4] = {};
    const auto add = [&](int chain, int64_t index, auto lanes) KC_INLINE {
      const F32 v = centre(load(x + index, lanes), lanes);
      sums[chain] += v;
      squares[chain] = mul_add(v, v, squares[chain]);
    };
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
#pragma GCC unroll 4
      for (int chain = 0; chain < 4; ++chain) add(chain, i + chain * kLanes, Full{});
    }
    for_each_vector(end - i, [&](int64_t j, auto lanes) KC_INLINE { add(0, i + j, lanes); });
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    total_square += sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
    i = end;
  }
  const double share = 1.0 / count, mean = total * share;
  return {mean, total_square * share - mean * mean};
}

struct LayerNorm {
  int64_t columns;
  const float *weight, *bias;
  double eps;
  bool streaming;

  // Returns the factor that normalized the row.
  template <class In, class Out>
  float apply(const In* x, const In* upcoming, Out* out) const {
    float centre = 0;
    Moments found = moments(x, columns, [](F32 v, auto) KC_INLINE { return v; });
    if (found.mean * found.mean > found.variance) {
      centre = found.mean;
      found = moments(x, columns, [=](F32 v, auto lanes) KC_INLINE { return filled(v - centre, lanes, 0); });
    }
    const double spread = found.variance + eps;
    if (!(spread > 1e-30 && spread < 1e38 && found.mean * found.mean <= spread)) return apply_in_double(x, out);
    const float scale = 1 / __builtin_sqrt(spread), shift = -found.mean * scale;
    write(x, upcoming, out, [=](F32 v) KC_INLINE { return mul_add(v - centre, splat(scale), splat(shift)); });
    return scale;
  }

 private:
  template <class In, class Out, class Normalize>
  KC_INLINE void write(const In* x, const In* upcoming, Out* out, Normalize normalize) const {
    write_row(out, columns, streaming, [=, *this](int64_t i, auto lanes) KC_INLINE {
      prefetch(upcoming, i);
      return mul_add(normalize(load(x + i, lanes)), load(weight + i, lanes), load(bias + i, lanes));
    });
  }

  // For rows whose squares leave float32's range, and rows that vary by less than their mean's rounding.
  template <class In, class Out>
  __attribute__((cold, noinline)) float apply_in_double(const In* x, Out* out) const {
    const auto average = [&](auto term) {
      double sum = 0;
      for_each_vector(columns, [&](int64_t i, auto lanes) {
        const F32 v = load(x + i, lanes);
        for (int lane = 0; lane < smaller(kLanes, columns - i); ++lane) sum += term(double{v[lane]});
      });
      return sum / columns;
    };
    const double mean = average([](double v) { return v; });
    const double scale = 1 / __builtin_sqrt(average([=](double v) { return (v - mean) * (v - mean); }) + eps);
    write(x, x, out, [=](F32 v) {
      for (int lane = 0; lane < kLanes; ++lane) v[lane] = static_cast<float>((v[lane] - mean) * scale);
      return v;
    });
    return scale;
  }
};

inline const float* vector_or(const View& view, float absent, int64_t count, Arena& scratch) {
  if (view.name) return float_vector(view, 0, scratch);
  float* values = take<float>(scratch, count);
  for (int64_t i = 0; i < count; ++i) values[i] = absent;
  return values;
}

}  // namespace
}  // namespace kc
