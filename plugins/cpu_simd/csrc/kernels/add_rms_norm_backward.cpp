// Returns the gradients that are needed, of the sum and the weight. The sum's is that of x and of the residual: it is
// float32 where their dtypes differ.
#include "kernels/norm_gradients.h"

namespace kc {
namespace {

void add_rms_norm_backward(Call& call) {
  NormBackward job = read_norm_backward(call);
  job.grad_sum = call.tensor("grad_sum", kFloats);
  job.residual = call.tensor("residual", kFloats);
  job.offset = call.number("offset");
  const View& x = job.x;
  call.require_shape(job.grad_sum, x.rank, x.shape);
  call.require_shape(job.residual, x.rank, x.shape);
  if (call.flag("needs_sum")) job.grad_x = call.output(x.dtype == job.residual.dtype ? x.dtype : kF32, x.rank, x.shape);
  job.grad_weight = output_if(call, "needs_weight", job.weight);
  KC_FLOAT_TARGET::norm_gradients(job, call.scratch);
}

}  // namespace

KC_KERNEL("add_rms_norm_backward", "grad, grad_sum, x, residual, weight, eps, offset, needs_sum, needs_weight",
          add_rms_norm_backward);

}  // namespace kc
