// Rows of floats times a weight of floats or of codes.
#include "kernels/matmul/streams.h"

namespace kc {
namespace {

using namespace matmul;

template <int Bits>
void quantized_panel(const Weight& weight, int64_t first, Rows<const float> x, int64_t rows, Rows<float> out) {
  bool done = rows <= 2 * kCodeRows;
  if (done) {
    for_each_row_tile<kCodeRows>(rows, [&](int64_t row, auto size) KC_INLINE {
      done &= stream_codes<Bits, size.value>(weight, first, x.from(row), out.from(row));
    });
  }
  if (!done) KC_TARGET::float_panel(weight, unpack_codes<Bits>, first, x, rows, out);
}

}  // namespace

void KC_TARGET::float_panel(const Weight& weight, Unpack unpack, int64_t first, Rows<const float> x, int64_t rows,
                            Rows<float> out) {
  alignas(64) float panel[kFloatDepth * kPanel];
  const int64_t step = chain_length(weight);
  for (int64_t k = 0; k < weight.inputs; k += step) {
    const Range inputs = {k, smaller(weight.inputs, k + step)};
    unpack(weight, first, inputs, panel);
    Prefetcher next = next_panel(weight, first, inputs, ceil_div(rows, kFloatRows));
    for_each_row_tile<kFloatRows>(rows, [&](int64_t row, auto size) KC_INLINE {
      next.fetch_share();
      float_tile<size.value>(panel, inputs.size(), x.from(row, k), out.from(row), k);
    });
  }
}

void KC_TARGET::multiply_dense(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs,
                               Rows<float> out) {
  with_float_type(weight.dtype, [&](auto element) {
    multiply_elements<decltype(element)>(weight, x, rows, outputs, out);
  });
}

void KC_TARGET::multiply_codes(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs,
                               Rows<float> out) {
  for_each_panel(rows, outputs, out, [&](int64_t first, int64_t row, int64_t count, Rows<float> target) {
    (weight.bits == 8 ? quantized_panel<8> : quantized_panel<4>)(weight, first, x.from(row), count, target);
  });
}

}  // namespace kc
