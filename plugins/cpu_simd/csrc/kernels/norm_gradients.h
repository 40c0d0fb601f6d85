// The backward pass that the norms share.
#pragma once

#include "kernels/row_writer.h"

namespace kc {

// The views are checked. One without a name is absent, or not wanted.
struct NormBackward {
  bool centred;
  double eps, offset;
  View grad, x, weight;
  View residual, grad_sum;  // both or neither: the norm was of x + residual, which was an output too
  View grad_x, grad_weight, grad_bias;
};

namespace KC_FLOAT_TARGET {
void norm_gradients(const NormBackward& job, Arena& scratch);
}  // namespace KC_FLOAT_TARGET

namespace {

inline NormBackward read_norm_backward(Call& call) {
  NormBackward job = {};
  job.grad = call.tensor("grad", kFloats);
  job.x = call.tensor("x", kFloats);
  job.weight = call.optional_tensor("weight", kFloats);
  job.eps = call.number("eps");
  const int64_t columns = width(job.x);
  call.require_rank(job.x, 1);
  call.require_shape(job.grad, job.x.rank, job.x.shape);
  if (job.weight.name) call.require_shape(job.weight, 1, &columns);
  return job;
}

}  // namespace
}  // namespace kc
