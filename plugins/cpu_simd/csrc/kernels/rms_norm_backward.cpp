// Returns the gradients that are needed, of x and the weight.
#include "kernels/norm_gradients.h"

namespace kc {
namespace {

void rms_norm_backward(Call& call) {
  NormBackward job = read_norm_backward(call);
  job.offset = call.number("offset");
  job.grad_x = output_if(call, "needs_x", job.x);
  job.grad_weight = output_if(call, "needs_weight", job.weight);
  KC_FLOAT_TARGET::norm_gradients(job, call.scratch);
}

}  // namespace

KC_KERNEL("rms_norm_backward", "grad, x, weight, eps, offset, needs_x, needs_weight", rms_norm_backward);

}  // namespace kc
