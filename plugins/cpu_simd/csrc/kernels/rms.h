// RMS normalization of one row, for the kernels that contain it.
#pragma once

#include "kernels/rows.h"

namespace kc {
namespace {

struct RmsNorm {
  int64_t columns;
  View weight;
  double eps, offset;

  RmsNorm(int64_t columns, double eps) : columns(columns), weight(), eps(eps), offset(0) {}

  RmsNorm(Call& call, const View& x)
      : columns(width(x)),
        weight(call.optional_tensor("weight", kFloats)),
        eps(call.number("eps")),
        offset(call.number("offset")) {
    call.require_rank(x, 1);
    if (weight.name) call.require_shape(weight, 1, &columns);
  }

  // offset + weight, or null without a weight.
  const float* gains(Arena& scratch) const {
    return weight.name ? float_vector(weight, static_cast<float>(offset), scratch) : nullptr;
  }

  // The row at `upcoming` is prefetched while this one is written, so that reading and writing overlap. Returns the
  // factor that normalized the row.
  template <class In, class Out>
  float apply(const In* x, const float* gains, Out* out, bool streaming = false, const void* upcoming = nullptr) const {
    const double squares = sum_over(columns, [=](int64_t i, auto lanes) KC_INLINE {
      const F32 v = load(x + i, lanes);
      return v * v;
    });
    const double mean = squares / columns + eps;
    if (!(mean > 1e-30 && mean < 1e38)) return apply_in_double(x, gains, out);
    const float scale = 1 / __builtin_sqrt(mean);
    write(x, gains, out, streaming, upcoming ? upcoming : x, [=](F32 v) KC_INLINE { return v * scale; });
    return scale;
  }

 private:
  template <class In, class Out, class Normalize>
  KC_INLINE void write(const In* x, const float* gains, Out* out, bool streaming, const void* upcoming,
                       Normalize normalize) const {
    write_row(out, columns, streaming, [=](int64_t i, auto lanes) KC_INLINE {
      prefetch(static_cast<const In*>(upcoming), i);
      const F32 v = normalize(load(x + i, lanes));
      return gains ? v * load(gains + i, lanes) : v;
    });
  }

  // For rows whose squares overflow or underflow float32.
  template <class In, class Out>
  __attribute__((cold, noinline)) float apply_in_double(const In* x, const float* gains, Out* out) const {
    double squares = 0;
    for_each_vector(columns, [&](int64_t i, auto lanes) {
      const F32 v = load(x + i, lanes);
      for (int lane = 0; lane < kLanes; ++lane) squares += double{v[lane]} * v[lane];
    });
    const double scale = 1 / __builtin_sqrt(squares / columns + eps);
    write(x, gains, out, false, x, [=](F32 v) {
      for (int lane = 0; lane < kLanes; ++lane) v[lane] = static_cast<float>(v[lane] * scale);
      return v;
    });
    return scale;
  }
};

}  // namespace
}  // namespace kc
