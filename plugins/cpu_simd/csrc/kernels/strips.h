// The first half of an MLP. It is computed a strip of outputs at a time, so that the sums are used while in the cache.
#pragma once

#include "kernels/activations.h"
#include "kernels/projection.h"

namespace kc {
namespace {
namespace matmul {

// activation(gate(x)) * up(x). `up` may be null.
struct Activated {
  const Projection &gate, *up;
  Activation activation;

  // Calls finish(row, first output, count, values) from every thread, on runs that cover rows [0, rows) of the result.
  // Each run starts at a multiple of kInputPart.
  template <class Finish>
  void for_each_run(const Input& input, int64_t rows, const Finish& finish) const {
    const double work = (up ? 2 : 1) * product_work(gate.weight, rows);
    parallel_pieces<kInputPart>(rows, gate.weight.outputs, work, [&](Range these, Range outputs, Arena& scratch) {
      constexpr int64_t kMostSums = 8192;
      const int64_t strip = smaller(outputs.size(), round_up(ceil_div(kMostSums, these.size()), kInputPart));
      const Rows<float> gates = take_rows<float>(scratch, these.size(), strip);
      const Rows<float> ups = take_rows<float>(scratch, up ? these.size() : 1, strip);
      for (int64_t i = 0; !up && i < strip; ++i) ups[0][i] = 1;
      for (int64_t first = outputs.begin; first < outputs.end; first += strip) {
        const Range own = {first, smaller(first + strip, outputs.end)};
        multiply(gate.weight, input, these, own, gates);
        if (up) multiply(up->weight, input, these, own, ups);
        for (int64_t r = 0; r < these.size(); ++r) {
          gate.add_bias(first, own.size(), gates[r]);
          if (up) up->add_bias(first, own.size(), ups[r]);
          apply_gate(activation, gates[r], ups[up ? r : 0], gates[r], own.size());
          finish(these.begin + r, first, own.size(), gates[r]);
        }
      }
    });
  }

  // The result goes straight into the next product's input, and is never stored as floats if that one rounds.
  void feed(const Input& input, int64_t rows, const Input& next) const {
    for_each_run(input, rows, [&](int64_t row, int64_t first, int64_t count, const float* values) {
      next.set_part(row, first, count, values);
    });
  }
};

}  // namespace matmul
}  // namespace
}  // namespace kc
