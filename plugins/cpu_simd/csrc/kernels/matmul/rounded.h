// Rows rounded to int8, times a quantized weight.
#pragma once

#include "kernels/matmul/dots.h"

namespace kc {
namespace {
namespace matmul {

typedef int32_t QuadBits __attribute__((vector_size(16)));

// The largest magnitude, or NaN if there is one. It is never so small that a scale would be subnormal.
KC_INLINE inline float largest_of(const float* values, int length) {
  const auto larger = [](QuadBits a, QuadBits b) KC_INLINE { return a > b ? a : b; };
  const auto magnitudes = [=](int k) KC_INLINE { return read_as<QuadBits>(values + k) & INT32_MAX; };
  QuadBits peak = (QuadBits)(Quad{} + 0x1p-110f);  // magnitudes order as their bits do, with NaN on top
  for (int k = 0; k < length; k += 8) peak = larger(peak, larger(magnitudes(k), magnitudes(k + 4)));
  peak = larger(peak, QuadBits{peak[2], peak[3], peak[0], peak[1]});
  return ((Quad)larger(peak, QuadBits{peak[1], peak[0], peak[3], peak[2]}))[0];
}

// A block that holds a NaN or an infinity gets a scale of NaN.
template <int Bits>
KC_INLINE inline void round_block(const float* values, int length, float largest, char* block) {
  const float inverse = 127 / largest;
  int8_t levels[32];
  typedef uint32_t Sums __attribute__((vector_size(16)));
  Sums sums = {};
  for (int k = 0; k < length; k += 8) {
    // Floats near 1.5 * 2^23 are one apart, so the sum rounds to nearest and ends in the level's two's complement.
    const Quad a = read_as<Quad>(values + k) * inverse + 0x1.8p23f;
    const Quad b = read_as<Quad>(values + k + 4) * inverse + 0x1.8p23f;
    write_low_bytes(levels + k, a, b);
    sums += (Sums)a + (Sums)b;
  }
  sums += Sums{sums[2], sums[3], sums[0], sums[1]};
  const auto sum = static_cast<int16_t>(sums[0] + sums[1]);
  write_block<Bits>(levels, length, sum, largest * (1.0f / 127) + largest * 0, block);
}

template <int Bits>
void round_row(const float* values, int64_t count, int length, char* row) {
  int64_t k = 0;
  while (length == 32 && k + 32 <= count) {
    // In two passes, since one block's steps each wait for the one before.
    float largest[16];
    const int64_t blocks = smaller(16, (count - k) / 32);
    for (int64_t i = 0; i < blocks; ++i) largest[i] = largest_of(values + k + 32 * i, 32);
    for (int64_t i = 0; i < blocks; ++i, k += 32, row += block_bytes<Bits>(32))
      round_block<Bits>(values + k, 32, largest[i], row);
  }
  for (; k < count; k += length, row += block_bytes<Bits>(length)) {
    float padded[32] = {};
    __builtin_memcpy(padded, values + k, smaller(length, count - k) * sizeof(float));
    round_block<Bits>(padded, length, largest_of(padded, length), row);
  }
}

// How a row's blocks line up with a weight's groups.
struct Blocks {
  int64_t length, count, per_group;

  explicit Blocks(const Weight& weight)
      : length(rounding_length(weight)),
        count((weight.inputs + length - 1) >> __builtin_ctzll(length)),
        per_group(weight.group_size >> __builtin_ctzll(length)) {}
};

// Fetches the codes that come next, evenly over the blocks of two or more row tiles, so that memory and arithmetic
// overlap. A burst would stall the loop: a core has room for only a few misses at a time.
template <int Bits>
struct Lookahead {
  static constexpr int kLines = kPanel * Bits / 32;  // half of those of a block of 32
  const char* codes;
  int64_t step;

  Lookahead(const char* next, int64_t bytes, int64_t blocks, int64_t rows)
      : codes(next), step(bytes / (kLines * blocks * ceil_div(rows, kDotRows))) {}

  KC_INLINE void fetch() {
    KC_UNROLL for (int i = 0; i < kLines; ++i, codes += step) prefetch(codes, 0);
  }
};

template <int R>
KC_INLINE inline void add_scaled(const U32 (&sums)[R][kVectors], const F32 (&scales)[kVectors], const char* block,
                                 int64_t pitch, F32 (&totals)[R][kVectors]) {
  for_each_register<R>([&](int r, int v) KC_INLINE {
    const F32 sum = __builtin_convertvector((I32)sums[r][v], F32);
    totals[r][v] = mul_add(sum, scales[v] * block_scale(block + r * pitch), totals[r][v]);
  });
}

// A tile that is alone prefetches as it streams the codes. Otherwise it has a share of `next`.
template <int Bits, int R, bool Alone>
__attribute__((noinline)) void rounded_tile(Codes weight, const Blocks blocks, Rows<const char> x, Rows<float> out,
                                            Lookahead<Bits>* next) {
  F32 totals[R][kVectors] = {};
  const char* block = x.data;
  for (int64_t left = blocks.count, in_group = blocks.per_group; left; --left) {
    U32 sums[R][kVectors];
    if constexpr (!Alone) next->fetch();
    block_sums<Bits, Alone>(weight, block, x.pitch, blocks.length, sums);
    F32 scales[kVectors];
    KC_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = weight.scale(v);
    weight.prefetch_scales();
    add_scaled(sums, scales, block, x.pitch, totals);
    block += block_bytes<Bits>(blocks.length);
    if (!--in_group) in_group = blocks.per_group, weight.scales += kTile;
  }
  write_tile(totals, out, false);
}

// In `panel`, each block is followed by its scales.
template <int R>
__attribute__((noinline)) void paired_tile(const U32* panel, int64_t count, int64_t length, Rows<const char> x,
                                           Rows<float> out, bool add, Lookahead<8>& next) {
  F32 totals[R][kVectors] = {};
  // One chain over all blocks, as in rounded_tile, so that a row's bits do not depend on the number of rows.
  if (add) for_each_register<R>([&](int r, int v) KC_INLINE { totals[r][v] = load(out[r] + v * kLanes); });
  for (const char* block = x.data; count; --count, block += block_bytes<8>(length), panel += kVectors) {
    U32 sums[R][kVectors];
    next.fetch();
    paired_sums(panel, block, x.pitch, length, sums);
    F32 scales[kVectors];
    KC_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = (F32)panel[v];
    add_scaled(sums, scales, block, x.pitch, totals);
  }
  write_tile(totals, out, false);
}

inline void paired_panel(Codes weight, const Blocks blocks, Rows<const char> x, int64_t rows, Rows<float> out) {
  constexpr int64_t kRoom = 5 * kPanelBytes / 4 / sizeof(U32);
  U32 panel[kRoom];
  const int64_t most = kRoom / (paired_vectors(blocks.length) + kVectors);
  const int64_t step = ceil_div(blocks.count, ceil_div(blocks.count, most));
  int64_t in_group = blocks.per_group;
  for (int64_t first = 0; first < blocks.count; first += step) {
    const int64_t count = smaller(step, blocks.count - first);
    U32* target = panel;
    for (int64_t i = 0; i < count; ++i, target += kVectors) {
      target = pair_block<false>(weight, blocks.length, target);
      KC_UNROLL for (int v = 0; v < kVectors; ++v) target[v] = (U32)weight.scale(v);
      weight.prefetch_scales();
      if (!--in_group) in_group = blocks.per_group, weight.scales += kTile;
    }
    const int64_t coming = smaller(count * blocks.length * kTile, weight.end - weight.codes);
    Lookahead<8> next(weight.codes, coming, count, rows);
    for_each_row_tile<kDotRows>(rows, [&](int64_t row, auto size) KC_INLINE {
      paired_tile<size.value>(panel, count, blocks.length, x.from(row, first * block_bytes<8>(blocks.length)),
                              out.from(row), first, next);
    });
  }
}

inline void rounded_panel(const Weight& weight, int64_t first, Rows<const char> x, int64_t rows, Rows<float> out) {
  const Codes codes(weight, first);
  const Blocks blocks(weight);
  if constexpr (kPairsProducts)
    if (weight.bits == 8 && rows > kDotRows) return paired_panel(codes, blocks, x, rows, out);
  with_bits(weight.bits, [&](auto bits) KC_INLINE {
    constexpr int kBits = decltype(bits)::value;
    if (rows <= kDotRows)
      return with_count<kDotRows>(rows, [&](auto size) KC_INLINE {
        rounded_tile<kBits, size.value, true>(codes, blocks, x, out, nullptr);
      });
    const int64_t bytes = weight.groups * weight.group_size * kBits * (kPanel / 8), left = codes.end - codes.codes;
    Lookahead<kBits> next(codes.codes + (left > bytes ? bytes : 0), left > bytes ? smaller(bytes, left - bytes) : 0,
                          blocks.count, rows);
    for_each_row_tile<kDotRows>(rows, [&](int64_t row, auto size) KC_INLINE {
      rounded_tile<kBits, size.value, false>(codes, blocks, x.from(row), out.from(row), &next);
    });
  });
}

}  // namespace matmul
}  // namespace
}  // namespace kc
