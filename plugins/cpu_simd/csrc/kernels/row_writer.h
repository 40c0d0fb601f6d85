// The row-wise backward kernels are compiled for float32 rows alone: a RowReader<float> widens, and this rounds.
#pragma once

#include "kernels/rows.h"

namespace kc {
namespace {

// Writes runs of at most `longest` elements to a contiguous output of any float dtype.
class RowWriter {
 public:
  RowWriter(const View& out, int64_t longest, bool streaming, Arena& scratch)
      : out_(out), streaming_(streaming) {
    if (out.name && out.dtype != kF32) staged_ = take<float>(scratch, longest);
  }

  // As write_row, from element `first` of the output.
  template <class Value>
  KC_INLINE void write(int64_t first, int64_t count, Value value) const {
    write_row(staged_ ? staged_ : reinterpret_cast<float*>(out_.data) + first, count, streaming_ && !staged_, value);
    if (staged_) round(first, count);
  }

 private:
  __attribute__((noinline)) void round(int64_t first, int64_t count) const {
    const auto value = [values = staged_](int64_t i, auto lanes) KC_INLINE { return load(values + i, lanes); };
    if (out_.dtype == kBF16) return write_row(reinterpret_cast<BF16*>(out_.data) + first, count, streaming_, value);
    write_row(reinterpret_cast<F16*>(out_.data) + first, count, streaming_, value);
  }

  View out_;
  bool streaming_;
  float* staged_ = nullptr;
};

// An output like `view` if the flag `needs` is set. Otherwise a view without a name.
inline View output_if(Call& call, const char* needs, const View& view) {
  if (!call.flag(needs)) return {};
  if (!view.name) call.fail("%s is set, but there is no such tensor", needs);
  return call.output_like(view);
}

}  // namespace
}  // namespace kc
