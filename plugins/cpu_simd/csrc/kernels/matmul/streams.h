// Rows of floats times any weight, for few rows: the weight goes from memory to registers, in the order it lies in.
#pragma once

#include "kernels/matmul/floats.h"

namespace kc {
namespace {
namespace matmul {

constexpr int kDenseRows = kRegisters == 16 ? 3 : 4, kCodeRows = kRegisters / kVectors < 8 ? 2 : 4;

// Sums a group's products before it scales them, with the levels left in the top bits. That overflows for inputs
// above 2^90 or so, and the result says whether every output is finite.
template <int Bits, int R>
__attribute__((noinline)) bool stream_codes(const Weight& weight, int64_t first, Rows<const float> x, Rows<float> out) {
  constexpr int kPerWord = 32 / Bits, kChains = R * kVectors < 4 ? 2 : 1;
  Codes codes(weight, first);
  F32 totals[R][kVectors] = {};
  for (int64_t k = 0; k < weight.inputs; codes.scales += kTile) {
    F32 sums[kChains][R][kVectors] = {};
    for (const int64_t end = smaller(weight.inputs, k + weight.group_size); k < end; k += kPerWord) {
      codes.prefetch_word(0);
      KC_UNROLL for (int i = 0; i < kPerWord; ++i) {
        KC_UNROLL for (int v = 0; v < kVectors; ++v) {
          const U32 top = level_on_top<Bits>(codes.word(0, v), i) & ~0u << (32 - Bits);
          const F32 level = __builtin_convertvector((I32)top, F32);
          KC_UNROLL for (int r = 0; r < R; ++r)
            sums[i % kChains][r][v] = mul_add(splat(x[r][k + i]), level, sums[i % kChains][r][v]);
        }
      }
      codes.codes += kWordBytes;
    }
    codes.prefetch_scales();
    for_each_register<R>([&](int r, int v) KC_INLINE {
      const F32 sum = kChains == 2 ? sums[0][r][v] + sums[kChains - 1][r][v] : sums[0][r][v];
      totals[r][v] = mul_add(sum * (1.0f / (1 << (32 - Bits))), codes.scale(v), totals[r][v]);
    });
  }
  write_tile(totals, out, false);
  F32 zeros = {};
  for_each_register<R>([&](int r, int v) KC_INLINE { zeros += totals[r][v] * 0; });
  return sum_lanes(zeros) == 0;
}

// A dense weight whose inputs are adjacent: dot products of R rows with four outputs.
template <class T, int R>
__attribute__((noinline)) void stream_inputs(const Weight& weight, Range outputs, Rows<const float> x,
                                             Rows<float> out) {
  constexpr int kLine = 64 / sizeof(T);
  const int64_t whole = weight.inputs / kLanes * kLanes;
  T tails[4][kLanes] = {};
  for (int64_t n = outputs.begin; n < outputs.end; n += 4) {
    const int64_t ahead = n + 8 <= weight.outputs ? 4 * weight.output_stride / sizeof(T) : 0;
    const T* rows[4];
    KC_UNROLL for (int i = 0; i < 4; ++i)
      rows[i] = reinterpret_cast<const T*>(weight.data + smaller(n + i, outputs.end - 1) * weight.output_stride);
    if (whole < weight.inputs) {
      KC_UNROLL for (int i = 0; i < 4; ++i)
        __builtin_memcpy(tails[i], rows[i] + whole, (weight.inputs - whole) * sizeof(T));
    }
    F32 sums[R][4] = {};
    const auto add = [&](int i, const T* source, int64_t k) KC_INLINE {
      const F32 values = load(source);
      KC_UNROLL for (int r = 0; r < R; ++r) sums[r][i] = mul_add(load(x[r] + k), values, sums[r][i]);
    };
    for (int64_t k = 0; k < whole; k += kLanes) {
      if (k % kLine == 0) {
        KC_UNROLL for (int i = 0; i < 4; ++i) prefetch(rows[i], k + ahead);
      }
      KC_UNROLL for (int i = 0; i < 4; ++i) add(i, rows[i] + k, k);
    }
    if (whole < weight.inputs) {
      KC_UNROLL for (int i = 0; i < 4; ++i) add(i, tails[i], whole);
    }
    Quad totals[R];
    KC_UNROLL for (int r = 0; r < R; ++r) totals[r] = sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    for (int r = 0; r < R; ++r) {
      float* target = out[r] + (n - outputs.begin);
      if (n + 4 <= outputs.end)
        write_as(target, totals[r]);
      else
        __builtin_memcpy(target, &totals[r], (outputs.end - n) * sizeof(float));
    }
  }
}

// A dense weight whose outputs are adjacent: each row of `out` gathers multiples of eight inputs at a time.
template <class T>
__attribute__((noinline)) void stream_outputs(const Weight& weight, Range outputs, Rows<const float> x, int64_t rows,
                                              Rows<float> out) {
  constexpr int kInputs = 8, kLine = 64 / sizeof(T);
  const int64_t stride = weight.input_stride, width = outputs.size();
  const int64_t whole_width = width / kLanes * kLanes, whole_depth = weight.inputs / kInputs * kInputs;
  const auto at = [=, start = weight.data + outputs.begin * sizeof(T)](int64_t k, int64_t n) KC_INLINE {
    return reinterpret_cast<const T*>(start + k * stride) + n;
  };
  for (int64_t r = 0; r < rows; ++r) __builtin_memset(out[r], 0, width * sizeof(float));
  for (int64_t k = 0; k < whole_depth; k += kInputs) {
    for (int64_t r = 0; r < rows; ++r) {
      F32 factors[kInputs];
      KC_UNROLL for (int i = 0; i < kInputs; ++i) factors[i] = splat(x[r][k + i]);
      float* target = out[r];
      for (int64_t n = 0; n < whole_width; n += kLanes) {
        F32 sum = factors[0] * load(at(k, n));
        KC_UNROLL for (int i = 1; i < kInputs; ++i) sum = mul_add(factors[i], load(at(k + i, n)), sum);
        store(target + n, load(target + n) + sum);
        if (r == 0 && n % kLine == 0 && k + kInputs < whole_depth) {
          KC_UNROLL for (int i = 0; i < kInputs; ++i)
            prefetch(reinterpret_cast<const char*>(at(k + i, n)), kInputs * stride);
        }
      }
    }
  }
  for (int64_t k = whole_width < width ? 0 : whole_depth; k < weight.inputs; ++k) {
    const int64_t first = k < whole_depth ? whole_width : 0;
    for_each_vector(width - first, [&](int64_t n, auto lanes) KC_INLINE {
      const F32 values = load(at(k, first + n), lanes);
      for (int64_t r = 0; r < rows; ++r) {
        float* target = out[r] + first + n;
        store(target, mul_add(splat(x[r][k]), values, load(target, lanes)), lanes);
      }
    });
  }
}

// A dense weight of any strides, in the way that suits the number of rows.
template <class T>
void multiply_elements(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs, Rows<float> out) {
  if (weight.input_stride == sizeof(T) && rows <= (sizeof(T) == 4 ? 16 : 3 * kDenseRows)) {
    // Later tiles of rows find these outputs in the cache.
    const int64_t step = rows <= kDenseRows ? outputs.size() : 4;
    for (int64_t n = outputs.begin; n < outputs.end; n += step) {
      for_each_row_tile<kDenseRows>(rows, [&](int64_t row, auto size) KC_INLINE {
        stream_inputs<T, size.value>(weight, {n, smaller(n + step, outputs.end)}, x.from(row),
                                     out.from(row, n - outputs.begin));
      });
    }
  } else if (weight.output_stride == sizeof(T) && rows <= 4) {
    stream_outputs<T>(weight, outputs, x, rows, out);
  } else {
    for_each_panel(rows, outputs, out, [&](int64_t first, int64_t row, int64_t count, Rows<float> target) {
      KC_FLOAT_TARGET::float_panel(weight, unpack_dense<T>, first, x.from(row), count, target);
    });
  }
}

}  // namespace matmul
}  // namespace
}  // namespace kc
