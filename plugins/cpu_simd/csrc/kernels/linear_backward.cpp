// Returns the gradients that are asked for: x's, the weight's if x is given, and the bias's in float32.
#include "kernels/matmul/layer_gradients.h"

namespace kc {
namespace {

using namespace matmul;

void linear_backward(Call& call) {
  const Weight weight = read_dense_weight(call, "weight");
  const View x = call.optional_tensor("x", kFloats);
  const bool for_x = call.flag("for_x"), for_bias = call.flag("for_bias"), transposed = call.flag("transposed");
  LayerGradients gradients(call, weight, call.number("scale"));
  if (for_x) gradients.of_x();
  if (x.name) gradients.of_weight(x, transposed);
  if (for_bias) gradients.of_bias();
}

}  // namespace

KC_KERNEL("linear_backward", "grad, weight, x=None, for_x=True, for_bias=False, transposed=False, scale=1",
          linear_backward);

}  // namespace kc
