// A row's softmax, computed again for a backward pass.
#pragma once

#include "kernels/exponentials.h"

namespace kc {
namespace {

class Probabilities {
 public:
  Probabilities(int64_t columns, const Sharing& sharing, Arena& scratch)
      : columns_(columns),
        segments_(ceil_div(columns, kSegment)),
        sharing_(sharing),
        parts_(take<Mass>(scratch, segments_)),
        kept_(take<float>(scratch, columns + kLanes)) {}

  void compute(const float* x, const float* next_row) {
    if (segments_ == 1) {
      whole_ = exponentiate<true>(x, columns_, next_row, kept_);
      return;
    }
    sharing_.for_each_segment(columns_, [&](int64_t i, int64_t first, int64_t count) {
      parts_[i] = exponentiate<true>(x + first, count, after_segment(x, first, columns_, next_row), kept_ + first);
    });
    whole_ = combined(parts_, segments_);
  }

  // Calls body(first column, count, values, scale) on each segment in turn. Its probabilities are values * scale, and
  // the values fill whole vectors.
  template <class Body>
  KC_INLINE void for_each_segment(Body body) const {
    for (int64_t i = 0, first = 0; i < segments_; ++i, first += kSegment) {
      const double share = segments_ == 1 ? 1 : __builtin_exp(parts_[i].peak - whole_.peak);
      body(first, smaller(kSegment, columns_ - first), kept_ + first, share / whole_.sum);
    }
  }

 private:
  int64_t columns_, segments_;
  const Sharing& sharing_;
  Mass* parts_;
  float* kept_;
  Mass whole_ = {};
};

}  // namespace
}  // namespace kc
