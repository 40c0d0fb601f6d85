// targets: avx2 avx512_vnni neon
//
// The products that only a target with KC_HAS_DOT has.
#include "kernels/matmul/rounded.h"
#include "kernels/matmul/streams.h"

namespace kc {

using namespace matmul;

void KC_TARGET::round_input(int bits, const float* values, int64_t count, int length, char* row) {
  (bits == 8 ? round_row<8> : round_row<4>)(values, count, length, row);
}

void KC_TARGET::multiply_rounded(const Weight& weight, Rows<const char> x, int64_t rows, Range outputs,
                                 Rows<float> out) {
  for_each_panel(rows, outputs, out, [&](int64_t first, int64_t row, int64_t count, Rows<float> target) {
    rounded_panel(weight, first, x.from(row), count, target);
  });
}

void KC_TARGET::multiply_int8(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs, Rows<float> out) {
  multiply_elements<int8_t>(weight, x, rows, outputs, out);
}

}  // namespace kc
