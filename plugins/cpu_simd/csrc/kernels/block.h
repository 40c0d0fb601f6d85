// What the two halves of a decoder layer share: they normalize x on the way in, and add to it on the way out.
#pragma once

#include "kernels/projection.h"

namespace kc {
namespace {
namespace block {

using namespace matmul;

// The residual stream. `out` starts as a copy of x, made while its rows are normalized.
class Stream {
 public:
  Stream(Call& call, const View& x) : x_(x), norm_(width(x), call.number("eps")) {
    call.tensor("norm_weight", kFloats);
    gains_ = read_floats(call, "norm_weight", width(x));
    out_ = call.output_like(x);
  }

  // Rows `rows` of x become the first rows of `input`.
  void normalize(Range rows, const Input& input) const {
    const int64_t hidden = norm_.columns;
    parallel_for(rows.size(), 6.0 * rows.size() * hidden, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(x_, rows.begin + begin, scratch);
      float* normed = take<float>(scratch, hidden);
      for (int64_t row = begin; row < end; ++row) {
        const float* values = reader.next();
        with_row(rows.begin + row, [&](auto* target) { convert(values, target, hidden); });
        norm_.apply(values, gains_, normed);
        input.set_row(row, normed);
      }
    });
  }

  // Adds `source @ weight.T + bias` to rows `rows` of the output. `input` is room for the source's rows.
  void add_product(Range rows, Rows<float> source, const Input& input, const Weight& weight, const float* bias) const {
    parallel_for(rows.size(), 4.0 * rows.size() * weight.inputs, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t row = begin; row < end; ++row) input.set_row(row, source[row]);
    });
    add_product(rows, input, weight, bias);
  }

  // The same, for an input that has its rows.
  void add_product(Range rows, const Input& input, const Weight& weight, const float* bias) const {
    parallel_multiply(weight, input, rows.size(), [&](int64_t row, int64_t first, int64_t count, const float* sums) {
      with_row(rows.begin + row, [&](auto* target) {
        for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE {
          const F32 product = bias ? load(sums + i, lanes) + load(bias + first + i, lanes) : load(sums + i, lanes);
          store(target + first + i, load(target + first + i, lanes) + product, lanes);
        });
      });
    });
  }

 private:
  template <class Body>
  void with_row(int64_t row, const Body& body) const {
    with_float_type(out_.dtype, [&](auto element) {
      body(reinterpret_cast<decltype(element)*>(out_.data) + row * norm_.columns);
    });
  }

  const View x_;
  const RmsNorm norm_;
  const float* gains_;
  View out_;
};

}  // namespace block
}  // namespace
}  // namespace kc
