// What the backward passes of linear and quantized_linear share.
//
// Padding gives rows of the incoming gradient that are all zero. They are left out, but zero times an infinity or a NaN
// still comes out as NaN.
#pragma once

#include "kernels/matmul/blocked.h"

namespace kc {
namespace {
namespace matmul {

// Whether every element of a row times `factor` is zero. With a factor of zero, that is whether they are finite.
inline bool vanishes(const RowList& rows, int64_t row, float factor) {
  bool zero = true;
  with_float_type(rows.dtype, [&](auto element) {
    const auto* values = reinterpret_cast<const decltype(element)*>(rows.at[row]);
    for (int64_t first = 0, count = kLanes; zero && first < rows.width; first += count, count = 1024) {
      U32 bits = {};
      for_each_vector(smaller(count, rows.width - first), [&](int64_t i, auto lanes) KC_INLINE {
        bits |= (U32)(load(values + first + i, lanes) * factor);
      });
      for (int lane = 0; lane < kLanes; ++lane) zero &= !(bits[lane] << 1);
    }
  });
  return zero;
}

// For x @ weight.T * scale + bias. The methods make the call's outputs.
class LayerGradients {
 public:
  LayerGradients(Call& call, const Weight& weight, float scale = 1)
      : call_(call), weight_(weight), scale_(scale), view_(call.tensor("grad", kFloats)) {
    call.require_rank(view_, 1);
    require_weight_shape(call, weight, width(view_), weight.inputs);
    grad_ = list_rows(call.scratch, view_);
    zero_ = take<bool>(call.scratch, grad_.count);
    parallel_for(grad_.count, view_.numel / 4, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t row = begin; row < end; ++row) zero_[row] = vanishes(grad_, row, 1);
    });
  }

  // One of the zero rows is multiplied, and the others copy its result.
  void of_x() {
    const RowList out = output_rows(call_, view_, weight_.inputs);
    if (!out.width) return;
    int64_t first = 0;
    while (first < out.count && !zero_[first]) ++first;
    const auto counts = [&](int64_t row) { return !zero_[row] || row == first; };
    KC_FLOAT_TARGET::times_weight(chosen_rows(call_.scratch, grad_, counts), weight_,
                                  {chosen_rows(call_.scratch, out, counts), nullptr, nullptr, scale_});
    const RowList rest = chosen_rows(call_.scratch, out, [&](int64_t row) { return !counts(row); });
    parallel_for(rest.count, 1.0 * rest.count * rest.width, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t row = begin; row < end; ++row)
        __builtin_memcpy(rest.at[row], out.at[first], out.width * out.itemsize);
    });
  }

  void of_weight(const View& x, bool transposed) {
    call_.require_shape(x, view_.rank, shape_with_width(call_.scratch, view_, weight_.inputs));
    const int64_t sides[] = {weight_.outputs, weight_.inputs, weight_.outputs};
    const RowList out = list_rows(call_.scratch, call_.output(weight_.dtype, 2, sides + transposed));
    const RowList inputs = list_rows(call_.scratch, x);
    bool* idle = take<bool>(call_.scratch, grad_.count);
    parallel_for(grad_.count, x.numel / 4, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t row = begin; row < end; ++row) idle[row] = zero_[row] && vanishes(inputs, row, 0);
    });
    const auto counts = [&](int64_t row) { return !idle[row]; };
    const RowList a = chosen_rows(call_.scratch, grad_, counts), b = chosen_rows(call_.scratch, inputs, counts);
    KC_FLOAT_TARGET::transposed_times(transposed ? b : a, transposed ? a : b, {out, nullptr, nullptr, scale_});
  }

  void of_bias() {
    sum_rows(chosen_rows(call_.scratch, grad_, [&](int64_t row) { return !zero_[row]; }),
             {list_rows(call_.scratch, call_.output(kF32, 1, &weight_.outputs))});
  }

 private:
  Call& call_;
  const Weight& weight_;
  float scale_;
  View view_;
  RowList grad_;
  bool* zero_;
};

}  // namespace matmul
}  // namespace
}  // namespace kc
