// x @ weight.T * scale, plus a bias or a residual. For many rows it is faster than linear, but sums in another order.
#include "kernels/matmul/blocked.h"

namespace kc {
namespace {

using namespace matmul;

void linear_forward(Call& call) {
  const View x = call.tensor("x", kFloats);
  const Weight weight = read_dense_weight(call, "weight");
  call.require_rank(x, 1);
  require_weight_shape(call, weight, weight.outputs, width(x));
  const float* bias = kc::read_floats(call, "bias", weight.outputs);
  const float scale = call.number("scale");
  const View residual = call.optional_tensor("residual", kFloats);
  if (residual.name && !call.is_none("bias")) call.fail("takes a bias or a residual, not both");
  if (residual.name) call.require_shape(residual, x.rank, shape_with_width(call.scratch, x, weight.outputs));
  const RowList start = residual.name ? list_rows(call.scratch, residual) : RowList{};
  const RowList out = output_rows(call, x, weight.outputs);
  KC_FLOAT_TARGET::times_transposed_weight(list_rows(call.scratch, x), weight,
                                           {out, bias, residual.name ? &start : nullptr, scale});
}

}  // namespace

KC_KERNEL("linear_forward", "x, weight, bias=None, residual=None, scale=1", linear_forward);

}  // namespace kc
