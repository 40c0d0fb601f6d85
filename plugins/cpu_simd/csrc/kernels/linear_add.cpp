// targets: avx2 avx512_vnni neon
#include "kernels/projection.h"

namespace kc {
namespace {
namespace matmul {

void linear_add(Call& call) {
  const View x = call.tensor("x", kFloats);
  Projection layer(call, x, "weight", "bias");
  const bool may_round = call.flag("quantize_input");
  layer.start_from_residual(call, x);
  if (!layer.out.numel) return;

  const int64_t rows = layer.out.numel / layer.weight.outputs, step = rows_per_pass(rows, width(x));
  const Input input(call.scratch, step, may_round, layer.weight);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    Source(x).fill({done, done + count}, input);
    parallel_multiply(layer.weight, input, count, [&](int64_t row, int64_t first, int64_t length, float* sums) {
      layer.add_bias(first, length, sums);
      layer.add_to_output(done + row, first, length, sums);
    });
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("linear_add", "x, weight, residual, bias=None, quantize_input=False", matmul::linear_add);

}  // namespace kc
