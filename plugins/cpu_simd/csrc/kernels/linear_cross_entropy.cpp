#include "kernels/head.h"

namespace kc {
namespace {

void linear_cross_entropy(Call& call) { matmul::head_loss(call, false, false); }

}  // namespace

KC_KERNEL("linear_cross_entropy", "x, weight, target, bias=None, *, ignore_index=-100, reduction='mean', softcap=None",
          linear_cross_entropy);

}  // namespace kc
