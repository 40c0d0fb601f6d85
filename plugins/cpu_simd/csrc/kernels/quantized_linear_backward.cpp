// targets: portable avx2 avx512_vnni neon
//
// Returns the gradients that are asked for: x's, and the bias's in float32.
#include "kernels/matmul/layer_gradients.h"

namespace kc {
namespace {

using namespace matmul;

void quantized_linear_backward(Call& call) {
  const Weight weight = read_quantized_weight(call, "weight");
  const bool for_x = call.flag("for_x"), for_bias = call.flag("for_bias");
  LayerGradients gradients(call, weight);
  if (for_x) gradients.of_x();
  if (for_bias) gradients.of_bias();
}

}  // namespace

KC_KERNEL("quantized_linear_backward", "grad, weight, for_x=True, for_bias=False", quantized_linear_backward);

}  // namespace kc
