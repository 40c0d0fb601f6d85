// Rows of floats times any weight, for many rows: a panel of the weight is unpacked to float32, and used by them all.
#pragma once

#include "kernels/matmul/products.h"

namespace kc {
namespace {
namespace matmul {

constexpr int kFloatRows = kRegisters == 16 ? 12 / kVectors : kVectors == 2 ? 8 : 5;
constexpr int64_t kFloatDepth = kPanelBytes / sizeof(float) / kPanel;

// float_panel sums so many inputs in one chain, and adds the chains in turn.
inline int64_t chain_length(const Weight& weight) {
  return round_up(ceil_div(weight.inputs, ceil_div(weight.inputs, kFloatDepth)), 16);
}

template <int R>
__attribute__((noinline)) void float_tile(const float* panel, int64_t depth, Rows<const float> x, Rows<float> out,
                                          bool add) {
  F32 totals[R][kVectors] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, panel += kPanel) {
    for_each_register<R>([&](int r, int v) KC_INLINE {
      totals[r][v] = mul_add(splat(x[r][k]), load(panel + v * kLanes), totals[r][v]);
    });
  }
  write_tile(totals, out, add);
}

// Input `index` of a word of codes, with its level in the top bits. Flipping a code's top bit takes out its offset.
template <int Bits>
KC_INLINE inline U32 level_on_top(U32 word, int index) {
  return (word ^ (Bits == 8 ? 0x80808080u : 0x88888888u)) << (32 - Bits - (index % 4 * 8 + index / 4 * 4));
}

template <int Bits>
void unpack_codes(const Weight& weight, int64_t first, Range inputs, float* panel) {
  constexpr int kPerWord = 32 / Bits;
  Codes codes(weight, first);
  codes.scales += inputs.begin / weight.group_size * kTile;
  int64_t group_end = (inputs.begin / weight.group_size + 1) * weight.group_size;
  for (int64_t k = inputs.begin; k < inputs.end; k += kPerWord, panel += kPerWord * kPanel) {
    if (k == group_end) group_end += weight.group_size, codes.scales += kTile;
    codes.prefetch_word(k / kPerWord);
    KC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const U32 word = codes.word(k / kPerWord, v);
      const F32 scale = codes.scale(v);
      KC_UNROLL for (int i = 0; i < kPerWord; ++i) {
        const I32 level = (I32)level_on_top<Bits>(word, i) >> (32 - Bits);
        store(panel + i * kPanel + v * kLanes, __builtin_convertvector(level, F32) * scale);
      }
    }
  }
}

// `count` elements that are `stride` bytes apart, and zeros up to a whole vector.
template <class T>
KC_INLINE inline void read_floats(const char* source, int64_t count, int64_t stride, float* target) {
  for_each_vector(count, [&](int64_t i, auto lanes) KC_INLINE {
    if (stride == sizeof(T)) return store(target + i, load(reinterpret_cast<const T*>(source) + i, lanes));
    T values[kLanes] = {};
    for (int64_t j = 0; j < smaller(kLanes, count - i); ++j) values[j] = read_as<T>(source + (i + j) * stride);
    store(target + i, load(values));
  });
}

// Transposes four rows of four 32-bit words. Pitches are in bytes.
KC_INLINE inline void transpose_words(const char* source, int64_t source_pitch, char* target, int64_t target_pitch,
                                      uint32_t flip = 0) {
  typedef uint32_t Words __attribute__((vector_size(16)));
  const auto low = [](Words a, Words b) KC_INLINE { return Words{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Words a, Words b) KC_INLINE { return Words{a[2], b[2], a[3], b[3]}; };
  Words rows[4];
  KC_UNROLL for (int i = 0; i < 4; ++i) rows[i] = read_as<Words>(source + i * source_pitch) ^ flip;
  const Words a = low(rows[0], rows[2]), b = low(rows[1], rows[3]);
  const Words c = high(rows[0], rows[2]), d = high(rows[1], rows[3]);
  write_as(target, low(a, b));
  write_as(target + target_pitch, high(a, b));
  write_as(target + 2 * target_pitch, low(c, d));
  write_as(target + 3 * target_pitch, high(c, d));
}

inline bool runs_along_outputs(const Weight& weight) {
  return weight.input_stride != weight.itemsize && weight.output_stride < weight.input_stride;
}

template <class T>
void unpack_dense(const Weight& weight, int64_t first, Range inputs, float* panel) {
  const int64_t count = smaller(kPanel, weight.outputs - first), depth = inputs.size();
  const char* source = weight.data + first * weight.output_stride + inputs.begin * weight.input_stride;
  if (runs_along_outputs(weight)) {
    if (count < kPanel) __builtin_memset(panel, 0, depth * kPanel * sizeof(float));
    for (int64_t k = 0; k < depth; ++k)
      read_floats<T>(source + k * weight.input_stride, count, weight.output_stride, panel + k * kPanel);
    return;
  }
  alignas(64) float staged[4][kFloatDepth];
  for (int64_t n = 0; n < kPanel; n += 4) {
    for (int i = 0; i < 4; ++i)
      read_floats<T>(source + smaller(n + i, count - 1) * weight.output_stride, depth, weight.input_stride, staged[i]);
    for (int64_t k = 0; k < depth; k += 4)
      transpose_words(reinterpret_cast<const char*>(staged[0] + k), sizeof staged[0],
                      reinterpret_cast<char*>(panel + k * kPanel + n), kPanel * sizeof(float));
  }
}

// What unpacking will read after `inputs` of the panel at `first`.
inline Prefetcher next_panel(const Weight& weight, int64_t first, Range inputs, int64_t shares) {
  if (weight.bits) {
    const Codes codes(weight, first);
    const int64_t per_input = weight.bits * kTile / 8, offset = inputs.end * per_input;
    const int64_t left = codes.end - codes.codes - offset - (kPanel / kTile - 1) * codes.next_codes;
    return {codes.codes, offset, kPanel / kTile, codes.next_codes, smaller(inputs.size() * per_input, left), shares};
  }
  const bool last = inputs.end == weight.inputs;
  const int64_t output = last ? first + kPanel : first, input = last ? 0 : inputs.end;
  if (output >= weight.outputs) return {weight.data, 0, 0, 0, 0, shares};
  const int64_t offset = output * weight.output_stride + input * weight.input_stride;
  const int64_t count = smaller(kPanel, weight.outputs - output), depth = smaller(kFloatDepth, weight.inputs - input);
  if (runs_along_outputs(weight))
    return {weight.data, offset, depth, weight.input_stride, count * weight.itemsize + 63, shares};
  return {weight.data, offset, count, weight.output_stride, depth * weight.itemsize, shares};
}

}  // namespace matmul
}  // namespace
}  // namespace kc
