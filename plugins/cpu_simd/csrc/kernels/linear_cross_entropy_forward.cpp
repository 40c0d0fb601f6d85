// Returns the loss, each row's Summary and, with for_x, the gradient of each row's own loss.
#include "kernels/head.h"

namespace kc {
namespace {

void linear_cross_entropy_forward(Call& call) { matmul::head_loss(call, true, call.flag("for_x")); }

}  // namespace

KC_KERNEL("linear_cross_entropy_forward", "x, weight, target, bias, ignore_index, reduction, softcap, for_x",
          linear_cross_entropy_forward);

}  // namespace kc
