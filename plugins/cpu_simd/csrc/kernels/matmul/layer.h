// What linear and quantized_linear share: x @ weight.T + bias.
#pragma once

#include "kernels/matmul/multiply.h"
#include "kernels/rows.h"

namespace kc {
namespace {
namespace matmul {

inline void linear_layer(Call& call, const View& x, const Weight& weight, bool may_round) {
  const View bias = call.optional_tensor("bias", kFloats);
  call.require_rank(x, 1);
  require_weight_shape(call, weight, weight.outputs, width(x));
  if (bias.name) call.require_shape(bias, 1, &weight.outputs);
  const View out = call.output(x.dtype, x.rank, shape_with_width(call.scratch, x, weight.outputs));
  if (!out.numel) return;

  const float* offsets = bias.name ? float_vector(bias, 0, call.scratch) : nullptr;
  const int64_t rows = out.numel / weight.outputs, step = rows_per_pass(rows, weight.inputs);
  const Input input(call.scratch, step, may_round, weight);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    parallel_for(x.numel ? count : 0, 4.0 * count * weight.inputs, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(x, done + begin, scratch);
      for (int64_t row = begin; row < end; ++row) input.set_row(row, reader.next());
    });
    parallel_multiply(weight, input, count, [&](int64_t row, int64_t first, int64_t length, const float* sums) {
      with_float_type(out.dtype, [&](auto element) {
        auto* target = reinterpret_cast<decltype(element)*>(out.data) + (done + row) * weight.outputs + first;
        if (!offsets) return convert(sums, target, length);
        for_each_vector(length, [=](int64_t i, auto lanes) KC_INLINE {
          store(target + i, load(sums + i, lanes) + load(offsets + first + i, lanes), lanes);
        });
      });
    });
  }
}

}  // namespace matmul
}  // namespace
}  // namespace kc
