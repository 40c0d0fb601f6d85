// targets: portable avx2 avx512_vnni neon
#include "kernels/matmul/layer.h"

namespace kc {
namespace {

using namespace matmul;

void quantized_linear(Call& call) {
  const View x = call.tensor("x", kFloats);
  const Weight weight = read_quantized_weight(call, "weight");
  linear_layer(call, x, weight, call.flag("quantize_input"));
}

}  // namespace

KC_KERNEL("quantized_linear", "x, weight, bias=None, *, quantize_input=False", quantized_linear);

}  // namespace kc
