#include "kernels/matmul/layer.h"

namespace kc {
namespace {

using namespace matmul;

void linear(Call& call) {
  const View x = call.tensor("x", kFloats);
  linear_layer(call, x, read_dense_weight(call, "weight"), false);
}

}  // namespace

KC_KERNEL("linear", "x, weight, bias=None", linear);

}  // namespace kc
