// Rows of floats times any weight, for few rows: the weight goes from memory to registers, in the order it lies in.
#pragma once

#include "kernels/matmul/floats.h"
#include "simd/columns.h"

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

// A dense weight whose outputs are adjacent: each row of `out` gathers multiples of eight of `inputs` at a time.
template <class T>
__attribute__((noinline)) void stream_outputs(const Weight& weight, Range inputs, Range outputs, Rows<const float> x,
                                              int64_t rows, Rows<float> out) {
  constexpr int kInputs = 8, kLine = 64 / sizeof(T);
  const int64_t stride = weight.input_stride, width = outputs.size();
  const int64_t whole_width = width / kLanes * kLanes, whole_depth = inputs.end / kInputs * kInputs;
  const auto at = [=, start = weight.data + outputs.begin * sizeof(T)](int64_t k, int64_t n) KC_INLINE {
    return reinterpret_cast<const T*>(start + k * stride) + n;
  };
  for (int64_t r = 0; r < rows; ++r) __builtin_memset(out[r], 0, width * sizeof(float));
  for (int64_t k = inputs.begin; k < whole_depth; k += kInputs) {
    for (int64_t r = 0; r < rows; ++r) {
      F32 factors[kInputs];
      KC_UNROLL for (int i = 0; i < kInputs; ++i) factors[i] = splat(x[r][k + i]);
      float* target = out[r];
      for (int64_t n = 0; n < whole_width; n += kLanes) {
        F32 sum = load(target + n);
        KC_UNROLL for (int i = 0; i < kInputs; ++i) sum = mul_add(factors[i], load(at(k + i, n)), sum);
        store(target + n, sum);
        if (r == 0 && n % kLine == 0 && k + 2 * kInputs <= weight.inputs) {
          KC_UNROLL for (int i = 0; i < kInputs; ++i)
            prefetch(reinterpret_cast<const char*>(at(k + i, n)), kInputs * stride);
        }
      }
    }
  }
  for (int64_t k = whole_width < width ? inputs.begin : whole_depth; k < inputs.end; ++k) {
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

// The same in float_panel's chains, and so with its bits.
template <class T>
void stream_chains(const Weight& weight, Range outputs, Rows<const float> x, int64_t rows, Rows<float> out) {
  const int64_t length = chain_length(weight);
  stream_outputs<T>(weight, {0, smaller(length, weight.inputs)}, outputs, x, rows, out);
  Arena scratch;
  const Rows<float> sums = take_rows<float>(scratch, length < weight.inputs ? rows : 0, outputs.size());
  for (int64_t k = length; k < weight.inputs; k += length) {
    stream_outputs<T>(weight, {k, smaller(k + length, weight.inputs)}, outputs, x, rows, sums);
    for (int64_t r = 0; r < rows; ++r)
      for_each_vector(outputs.size(), [&](int64_t n, auto lanes) KC_INLINE {
        store(out[r] + n, load(out[r] + n, lanes) + load(sums[r] + n, lanes), lanes);
      });
  }
}

// stream_inputs for a few rows. Later tiles of rows find the outputs in the cache.
template <class T>
void stream_dots(const Weight& weight, Range outputs, Rows<const float> x, int64_t rows, Rows<float> out) {
  const int64_t step = rows <= kDenseRows ? outputs.size() : 4;
  for (int64_t n = outputs.begin; n < outputs.end; n += step) {
    for_each_row_tile<kDenseRows>(rows, [&](int64_t row, auto size) KC_INLINE {
      stream_inputs<T, size.value>(weight, {n, smaller(n + step, outputs.end)}, x.from(row),
                                   out.from(row, n - outputs.begin));
    });
  }
}

// Adds `depth` inputs to the lanes of R rows' dot products with a panel, which is in strips of four outputs. The lanes
// wait in `lanes` from the first inputs to the last, when they are summed into `out`.
template <int R>
__attribute__((noinline)) void dots_tile(const float* panel, int64_t strips, int64_t depth, Rows<const float> x,
                                         F32* lanes, bool first, bool last, Rows<float> out) {
  for (int64_t strip = 0; strip < strips; ++strip, lanes += 4 * R) {
    F32 sums[R][4];
    KC_UNROLL for (int i = 0; i < 4 * R; ++i) sums[i / 4][i % 4] = first ? F32{} : lanes[i];
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k += kLanes, panel += 4 * kLanes) {
      F32 inputs[R];
      KC_UNROLL for (int r = 0; r < R; ++r) inputs[r] = load(x[r] + k);
      KC_UNROLL for (int i = 0; i < 4; ++i) {
        const F32 values = load(panel + i * kLanes);
        KC_UNROLL for (int r = 0; r < R; ++r) sums[r][i] = mul_add(inputs[r], values, sums[r][i]);
      }
    }
    if (last) {
      KC_UNROLL for (int r = 0; r < R; ++r)
        write_as(out[r] + 4 * strip, sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]));
    } else {
      KC_UNROLL for (int i = 0; i < 4 * R; ++i) lanes[i] = sums[i / 4][i % 4];
    }
  }
}

// The sums of stream_inputs for many rows: a panel is unpacked to float32, and used by them all.
template <class T>
void blocked_dots(const Weight& weight, Range outputs, Rows<const float> x, int64_t rows, Rows<float> out) {
  constexpr int kRows = kRegisters == 16 ? 3 : 6;
  constexpr int64_t kWidth = 16, kDepth = 384;  // outputs and inputs that are unpacked at once
  const int64_t step = round_up(ceil_div(weight.inputs, ceil_div(weight.inputs, kDepth)), 16);
  alignas(64) float panel[kWidth * kDepth];
  Arena scratch;
  F32* lanes = take<F32>(scratch, smaller(rows, kRowBlock) * kWidth);
  const auto tile = [&](int64_t first, Rows<const float> these, int64_t count, Rows<float> target) {
    const int64_t strips = ceil_div(smaller(kWidth, outputs.end - first), 4);
    for (int64_t k = 0; k < weight.inputs; k += step) {
      const int64_t depth = smaller(step, weight.inputs - k);
      const bool last = k + depth == weight.inputs;
      for (int64_t n = 0; n < 4 * strips; ++n) {
        const char* source = weight.data + smaller(first + n, outputs.end - 1) * weight.output_stride;
        float* strip = panel + n / 4 * 4 * round_up(depth, kLanes) + n % 4 * kLanes;
        for_each_vector(depth, [&](int64_t i, auto part) KC_INLINE {
          store(strip + 4 * i, load(reinterpret_cast<const T*>(source) + k + i, part));
        });
      }
      const int64_t coming = last ? first + kWidth : first, input = last ? 0 : k + step;
      Prefetcher next(weight.data, coming * weight.output_stride + input * sizeof(T),
                      coming + kWidth <= weight.outputs ? kWidth : 0, weight.output_stride,
                      smaller(step, weight.inputs - input) * sizeof(T), ceil_div(count, kRows));
      for_each_row_tile<kRows>(count, [&](int64_t row, auto size) KC_INLINE {
        next.fetch_share();
        dots_tile<size.value>(panel, strips, depth, these.from(row, k), lanes + row * kWidth, !k, last,
                              target.from(row));
      });
    }
  };
  for_each_panel(rows, outputs, out, [&](int64_t first, int64_t row, int64_t count, Rows<float> target) {
    for (int64_t n = 0; n < smaller(kPanel, outputs.end - first); n += kWidth)
      tile(first + n, x.from(row), count, target.from(0, n));
  });
}

// A few adjacent inputs, in one chain as float_panel sums them: the panel at `first` is transposed in registers.
template <class T, int R>
__attribute__((noinline)) void stream_columns(const Weight& weight, int64_t first, Rows<const float> x,
                                              Rows<float> out) {
  const int64_t whole = weight.inputs / Columns<T>::kCount * Columns<T>::kCount;
  const int64_t count = smaller(kPanel, weight.outputs - first), step = weight.output_stride;
  const char* source = weight.data + first * step;
  F32 sums[R][kVectors] = {};
  if (count == kPanel)
    add_columns<T>(EvenRows<kPanel>(source, step), whole, x.data, x.pitch, sums, [] {});
  else
    add_columns<T>(FewerRows<kPanel>(source, step, count), whole, x.data, x.pitch, sums, [] {});
  for (int64_t k = whole; k < weight.inputs; ++k) {
    T column[kPanel] = {};
    for (int i = 0; i < count; ++i) column[i] = read_as<T>(source + i * step + k * sizeof(T));
    for_each_register<R>([&](int r, int v) KC_INLINE {
      sums[r][v] = mul_add(splat(x[r][k]), load(column + v * kLanes), sums[r][v]);
    });
  }
  write_tile(sums, out, false);
}

// A dense weight of any strides. The weight alone decides the order of a row's sums, so that its bits do not depend on
// the other rows: along the lanes if its inputs are adjacent and many, and otherwise in float_panel's chains.
template <class T>
void multiply_elements(const Weight& weight, Rows<const float> x, int64_t rows, Range outputs, Rows<float> out) {
  constexpr int64_t kFewInputs = 4 * kLanes;  // for these, summing the lanes would rival the products
  static_assert(kFewInputs <= kFloatDepth);
  const bool adjacent = weight.input_stride == sizeof(T);
  if constexpr (sizeof(T) > 1) {
    if (adjacent && weight.inputs <= kFewInputs && rows <= 4) {
      return for_each_panel(rows, outputs, out, [&](int64_t first, int64_t, int64_t, Rows<float> target) {
        for_each_row_tile<2>(rows, [&](int64_t row, auto size) KC_INLINE {
          stream_columns<T, size.value>(weight, first, x.from(row), target.from(row));
        });
      });
    }
  }
  if (adjacent && (weight.inputs > kFewInputs || sizeof(T) == 1)) {
    (rows <= (sizeof(T) == 4 ? 16 : 3 * kDenseRows) ? stream_dots<T> : blocked_dots<T>)(weight, outputs, x, rows, out);
  } else if (weight.output_stride == sizeof(T) && rows <= 4) {
    stream_chains<T>(weight, outputs, x, rows, out);
  } else {
    for_each_panel(rows, outputs, out, [&](int64_t first, int64_t row, int64_t count, Rows<float> target) {
      KC_FLOAT_TARGET::float_panel(weight, unpack_dense<T>, first, x.from(row), count, target);
    });
  }
}

}  // namespace matmul
}  // namespace
}  // namespace kc
