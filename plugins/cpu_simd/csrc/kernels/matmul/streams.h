// Rows of floats times any weight, for few rows: the weight goes from memory to registers, in the order it lies in.
#pragma once

#include "kernels/matmul/floats.h"

namespace kc {
namespace {
namespace matmul {

constexpr int kStreamRows = kRegisters == 16 ? 3 : 4;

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
          const F32 level = __builtin_convertvector((I32)(level_on_top<Bits>(codes.word(0, v), i) & ~0u << (32 - Bits)), F32);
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
__attribute__((noinline)) void stream_inputs(const Weight& weight, Range outputs, Rows<const float> x, Rows<float> out) {
  constexpr int kOutputs = 4, kLine = 64 / sizeof(T);
  const int64_t depth = weight.inputs, ahead = kOutputs * weight.output_stride / sizeof(T);
  for (int64_t n = outputs.begin; n < outputs.end; n += kOutputs) {
    const T* rows[kOutputs];
    KC_UNROLL for (int i = 0; i < kOutputs; ++i)
      rows[i] = reinterpret_cast<const T*>(weight.data + smaller(n + i, outputs.end - 1) * weight.output_stride);
    F32 sums[R][kOutputs] = {};
    const auto step = [&](int64_t k, auto lanes) KC_INLINE {
      KC_UNROLL for (int i = 0; i < kOutputs; ++i) {
        const F32 values = load(rows[i] + k, lanes);
        KC_UNROLL for (int r = 0; r < R; ++r) sums[r][i] = mul_add(load(x[r] + k), values, sums[r][i]);
      }
    };
    int64_t k = 0;
    for (; k + kLine <= depth; k += kLine) {
      KC_UNROLL for (int i = 0; i < kOutputs; ++i) prefetch(rows[i], k + ahead);
#pragma GCC unroll 2
      for (int j = 0; j < kLine; j += kLanes) step(k + j, Full{});
    }
    for_each_vector(depth - k, [&](int64_t j, auto lanes) KC_INLINE { step(k + j, lanes); });
    KC_UNROLL for (int r = 0; r < R; ++r) {
      KC_UNROLL for (int i = 0; i < kOutputs; ++i)
        if (n + i < outputs.end) out[r][n + i - outputs.begin] = sum_lanes(sums[r][i]);
    }
  }
}

// A dense weight whose outputs are adjacent: each row of `out` gathers multiples of eight inputs at a time.
template <class T>
__attribute__((noinline)) void stream_outputs(const Weight& weight, Range outputs, Rows<const float> x, int64_t rows,
                                              Rows<float> out) {
  constexpr int kInputs = 8;
  for (int64_t r = 0; r < rows; ++r) __builtin_memset(out[r], 0, outputs.size() * sizeof(float));
  const int64_t stride = weight.input_stride;
  const auto gather = [&](int64_t k, auto inputs) KC_INLINE {
    constexpr int kCount = inputs.value;
    const char* source = weight.data + k * stride + outputs.begin * sizeof(T);
    for (int64_t r = 0; r < rows; ++r) {
      F32 factors[kCount];
      KC_UNROLL for (int i = 0; i < kCount; ++i) factors[i] = splat(x[r][k + i]);
      float* target = out[r];
      for_each_vector(outputs.size(), [&](int64_t n, auto lanes) KC_INLINE {
        const char* column = source + n * sizeof(T);
        F32 sum = factors[0] * load(reinterpret_cast<const T*>(column), lanes);
        KC_UNROLL for (int i = 1; i < kCount; ++i)
          sum = mul_add(factors[i], load(reinterpret_cast<const T*>(column + i * stride), lanes), sum);
        store(target + n, load(target + n, lanes) + sum, lanes);
        if (r == 0 && n * sizeof(T) % 64 == 0) {
          KC_UNROLL for (int i = 0; i < kCount; ++i) prefetch(column, (kCount + i) * stride);
        }
      });
    }
  };
  int64_t k = 0;
  for (; k + kInputs <= weight.inputs; k += kInputs) gather(k, Count<kInputs>{});
  for (; k < weight.inputs; ++k) gather(k, Count<1>{});
}

}  // namespace matmul
}  // namespace
}  // namespace kc
