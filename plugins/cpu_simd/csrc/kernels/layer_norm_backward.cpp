// Returns the gradients that are needed, of x, the weight and the bias.
#include "kernels/norm_gradients.h"

namespace kc {
namespace {

void layer_norm_backward(Call& call) {
  NormBackward job = read_norm_backward(call);
  const View bias = call.optional_tensor("bias", kFloats);
  const int64_t columns = width(job.x);
  if (bias.name) call.require_shape(bias, 1, &columns);
  job.centred = true;
  job.grad_x = output_if(call, "needs_x", job.x);
  job.grad_weight = output_if(call, "needs_weight", job.weight);
  job.grad_bias = output_if(call, "needs_bias", bias);
  KC_FLOAT_TARGET::norm_gradients(job, call.scratch);
}

}  // namespace

KC_KERNEL("layer_norm_backward", "grad, x, weight, bias, eps, needs_x, needs_weight, needs_bias", layer_norm_backward);

}  // namespace kc
