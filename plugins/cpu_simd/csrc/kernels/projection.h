// What the kernels share that fuse linear layers with their neighbours.
#pragma once

#include "kernels/centred.h"
#include "kernels/matmul/multiply.h"
#include "kernels/rms.h"

namespace kc {
namespace {
namespace matmul {

inline Weight read_projection(Call& call, const char* name, int64_t outputs, int64_t inputs) {
  const Weight weight = read_weight(call, name);
  require_weight_shape(call, weight, outputs, inputs);
  return weight;
}

inline LayerNorm read_layer_norm(Call& call, int64_t columns, const char* weight_name, const char* bias_name) {
  const float *gains = read_floats(call, weight_name, columns), *shifts = read_floats(call, bias_name, columns);
  return {columns, gains ? gains : vector_or({}, 1, columns, call.scratch),
          shifts ? shifts : vector_or({}, 0, columns, call.scratch), call.number("eps"), false};
}

// A linear layer on the rows of x, and the tensor for its results.
struct Projection {
  Weight weight;
  const float* bias;
  View out = {};

  Projection(Call& call, const View& x, const char* weight_name, const char* bias_name)
      : weight(read_weight(call, weight_name)),
        bias(bias_name ? read_floats(call, bias_name, weight.outputs) : nullptr) {
    call.require_rank(x, 1);
    require_weight_shape(call, weight, weight.outputs, width(x));
  }

  const int64_t* shape_for(const View& x, Arena& scratch) const { return shape_with_width(scratch, x, weight.outputs); }

  void make_output(Call& call, const View& x) { out = call.output(x.dtype, x.rank, shape_for(x, call.scratch)); }

  // The output starts as a copy of the argument "residual".
  void start_from_residual(Call& call, const View& x) {
    const View residual = call.tensor("residual", x.dtype);
    call.require_shape(residual, x.rank, shape_for(x, call.scratch));
    out = call.output_like(residual);
    if (out.numel) with_row(0, [&](auto* target) { copy_rows(residual, target); });
  }

  void add_bias(int64_t first, int64_t count, float* sums) const {
    if (!bias) return;
    for_each_vector(count, [=, *this](int64_t i, auto lanes) KC_INLINE {
      store(sums + i, load(sums + i, lanes) + load(bias + first + i, lanes), lanes);
    });
  }

  // Writes a piece of the output, whose row `done` is the input's first.
  void write(const Input& input, int64_t done, Range rows, Range outputs, Arena& scratch) const {
    multiply_blocks(weight, input, rows, outputs, scratch, [&](int64_t row, int64_t first, int64_t count, float* sums) {
      add_bias(first, count, sums);
      with_row(done + row, [&](auto* target) { convert(sums, target + first, count); });
    });
  }

  void add_to_output(int64_t row, int64_t first, int64_t count, const float* sums, float scale = 1) const {
    with_row(row, [&](auto* target) {
      for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE {
        store(target + first + i, load(target + first + i, lanes) + load(sums + i, lanes) * scale, lanes);
      });
    });
  }

  template <class Body>
  void with_row(int64_t row, const Body& body) const {
    with_float_type(out.dtype,
                    [&](auto element) { body(reinterpret_cast<decltype(element)*>(out.data) + row * weight.outputs); });
  }
};

// The rows of x on their way into a product, through a norm if the op has one.
class Source {
 public:
  explicit Source(const View& x) : x_(x), rms_(width(x), 0) {}

  Source(Call& call, const View& x) : x_(x), rms_(width(x), call.number("eps")) {
    const int64_t hidden = width(x);
    if (call.is_none("norm")) return;
    kind_ = call.choice("norm", {"rms", "layer"}) ? kLayer : kRms;
    if (kind_ == kRms) gains_ = read_floats(call, "norm_weight", hidden, call.number("offset"));
    if (kind_ == kLayer) layer_ = read_layer_norm(call, hidden, "norm_weight", "norm_bias");
  }

  // Rows `rows` of x become the first rows of `input`.
  void fill(Range rows, const Input& input) const {
    const int64_t hidden = rms_.columns;
    parallel_for(hidden ? rows.size() : 0, 6.0 * rows.size() * hidden, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(x_, rows.begin + begin, scratch);
      float* normed = take<float>(scratch, hidden);
      for (int64_t row = begin; row < end; ++row) {
        const float* values = reader.next();
        if (kind_ == kRms) rms_.apply(values, gains_, normed);
        if (kind_ == kLayer) layer_.apply(values, values, normed);
        input.set_row(row, kind_ == kNone ? values : normed);
      }
    });
  }

 private:
  const View x_;
  const RmsNorm rms_;
  enum { kNone, kRms, kLayer } kind_ = kNone;
  const float* gains_ = nullptr;
  LayerNorm layer_ = {};
};

}  // namespace matmul
}  // namespace
}  // namespace kc
