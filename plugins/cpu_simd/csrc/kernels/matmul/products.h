// The products that csrc/shared holds, each on the calling thread. Kernels reach them through multiply.h.
#pragma once

#include "kernels/matmul/tiles.h"

namespace kc {

// Writes `inputs` of the panel of outputs at `first` as float32.
using Unpack = void (*)(const Weight& weight, int64_t first, Range inputs, float* panel);

namespace KC_FLOAT_TARGET {
void multiply_dense(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs, Rows<float> out);
void multiply_codes(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs, Rows<float> out);
void float_panel(const Weight& weight, Unpack unpack, int64_t first, Rows<const float> x, int64_t rows,
                 Rows<float> out);
}  // namespace KC_FLOAT_TARGET

#ifdef KC_HAS_DOT
namespace KC_TARGET {
// Stores `count` values as the blocks of dots.h, each of `length` levels.
void round_input(int bits, const float* values, int64_t count, int length, char* row);
void multiply_rounded(const Weight& weight, Rows<const char> x, int64_t rows, Range outputs, Rows<float> out);
void multiply_int8(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs, Rows<float> out);
}  // namespace KC_TARGET
#endif

}  // namespace kc
