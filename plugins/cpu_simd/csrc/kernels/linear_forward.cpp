// linear for training. It is faster for many rows, but sums in another order than linear does for few.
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
  const RowList out = output_rows(call, x, weight.outputs);
  KC_FLOAT_TARGET::times_transposed_weight(list_rows(call.scratch, x), weight, {out, bias});
}

}  // namespace

KC_KERNEL("linear_forward", "x, weight, bias=None", linear_forward);

}  // namespace kc
