// Attention, for the attention kernel and for kernels that contain one.
#pragma once

#include "kernels/kernel.h"

namespace kc {

// The views are [batch, heads, seq, dim] with shapes that agree, each of any float dtype and strides, except that the
// last dimension of `out` is dense. Only their data, dtype, shape and strides are read.
struct Attention {
  View q, k, v, out;
  View mask;  // broadcast to [batch, heads, queries, keys]; its data is null if there is none
  bool causal;
  float scale;
  int64_t window;  // 0 for none
  float softcap;   // 0 for none
};

namespace KC_FLOAT_TARGET {
// Runs its own parallel regions, so it is called from outside any.
void attend(const Attention& attention, Arena& scratch);
}  // namespace KC_FLOAT_TARGET

namespace {

using KC_FLOAT_TARGET::attend;

inline float read_scale(Call& call, int64_t dim) {
  return call.is_none("scale") ? 1 / __builtin_sqrt(dim) : call.number("scale");
}

inline int64_t read_window(Call& call, int64_t keys) {
  if (call.is_none("window")) return 0;
  const double given = call.number("window");  // it may not fit in 64 bits
  if (!(given >= 1)) call.fail("window must be at least 1, or None; got %g", given);
  return given < keys ? call.integer("window") : 0;
}

inline char* address(const View& view, int64_t batch, int64_t head, int64_t index) {
  return view.data + batch * view.strides[0] + head * view.strides[1] + index * view.strides[2];
}

}  // namespace
}  // namespace kc
