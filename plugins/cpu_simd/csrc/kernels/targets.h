// The targets and the reduction of a cross entropy.
#pragma once

#include "kernels/kernel.h"

namespace kc {
namespace {

enum Reduction { kMean, kSum, kNone };
constexpr int64_t kIgnored = -1;

// A checked copy, since another thread could change the tensor once the GIL is released.
inline const int64_t* read_targets(Call& call, const View& target, int64_t classes, int64_t ignore_index) {
  int64_t* targets = take<int64_t>(call.scratch, target.numel);
  for (int64_t row = 0; row < target.numel; ++row) {
    const char* element = target.data + row * target.strides[0];
    const int64_t value =
        target.dtype == kI64 ? read_as<int64_t>(element) : static_cast<int64_t>(read_number(element, target.dtype));
    if (value != ignore_index && (value < 0 || value >= classes))
      call.fail("target must be a class from 0 to %lld, or ignore_index; got %lld", static_cast<long long>(classes - 1),
                static_cast<long long>(value));
    targets[row] = value == ignore_index ? kIgnored : value;
  }
  return targets;
}

}  // namespace
}  // namespace kc
