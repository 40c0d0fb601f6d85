// Products of int8 rows with codes, in integers. simd/avx512_vnni.h describes Dot, which a target may lack.
//
// A row is stored as blocks. Each is a BlockHeader, then its levels as Dot arranges them. Its sums fit 24 bits.
#pragma once

#include "kernels/matmul/tiles.h"

namespace kc {
namespace {
namespace matmul {

#ifdef KC_HAS_DOT

constexpr int kDotRows = kRegisters == 32 && kVectors == 2 ? 6 : 4;

// Inputs that share a scale: never more than a group, so the rounding is at least as fine as the op allows.
inline int rounding_length(const Weight& weight) {
  return weight.group_size % 32 == 0 ? 32 : weight.group_size % 16 == 0 ? 16 : 8;
}

struct BlockHeader {
  float scale;           // of a sum, in Dot's units
  int32_t start;         // what a sum starts from, to take out the offset of the codes
  int32_t paired_start;  // the same for paired_sums
};

template <int Bits>
constexpr int64_t block_bytes(int64_t length) {
  return sizeof(BlockHeader) + length * Dot<Bits>::kParts * Bits / 8;
}

// `length` is a multiple of 8, and `sum` the sum of the levels.
template <int Bits>
KC_INLINE inline void write_block(const int8_t* levels, int length, int32_t sum, float scale, char* block) {
  const uint32_t own_products = Dot<Bits>::arrange(levels, length, block + sizeof(BlockHeader));
  const int32_t start = Dot<Bits>::start(sum);
  write_as(block + offsetof(BlockHeader, scale), scale * (1.0f / Dot<Bits>::kUnit));
  write_as(block + offsetof(BlockHeader, start), start);
  write_as(block + offsetof(BlockHeader, paired_start), start - own_products);
}

KC_INLINE inline U32 repeat_word(const char* source) { return U32{} + read_as<uint32_t>(source); }
KC_INLINE inline F32 block_scale(const char* block) { return splat(read_as<float>(block)); }

// One block of R rows with the codes as they lie, which it steps past.
template <int Bits, bool Prefetches = true, int R>
KC_INLINE inline void block_sums(Codes& weight, const char* block, int64_t pitch, int64_t length,
                                 U32 (&sums)[R][kVectors]) {
  using D = Dot<Bits>;
  constexpr int kWords = Bits / 4;  // in 8 inputs
  for_each_register<R>([&](int r, int v) KC_INLINE {
    sums[r][v] = repeat_word(block + r * pitch + offsetof(BlockHeader, start));
  });
  const char* levels = block + sizeof(BlockHeader);
  const auto eight_inputs = [&]() KC_INLINE {
    KC_UNROLL for (int word = 0; word < kWords; ++word) {
      if constexpr (Prefetches) weight.prefetch_word(word);
      KC_UNROLL for (int part = 0; part < D::kParts; ++part, levels += 4) {
        U32 codes[kVectors];
        KC_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = D::part(weight.word(word, v), part);
        for_each_register<R>([&](int r, int v) KC_INLINE {
          sums[r][v] = D::add(sums[r][v], codes[v], repeat_word(levels + r * pitch));
        });
      }
    }
    weight.codes += kWords * kWordBytes;
  };
  if (R <= 2 && length == 32) {  // with so few rows, the loop's own instructions count
    KC_UNROLL for (int i = 0; i < 4; ++i) eight_inputs();
  } else {
    const char* end = block + block_bytes<Bits>(length);
    do eight_inputs();
    while (levels != end);
  }
  for_each_register<R>([&](int r, int v) KC_INLINE { sums[r][v] = D::finish(sums[r][v]); });
}

// Winograd's inner product, for 8-bit codes on a target that multiplies 16 bits by 16. With a level x in the high
// byte of each operand and a code u in the low one,
//   (256 x1 + u0) (256 x0 + u1) = 256 (x0 u0 + x1 u1) + 65536 x0 x1 + u0 u1
// so one multiplication does the work of two. The last terms belong to a row alone and to an output alone: they are
// summed ahead of time, and the sum starts from their negative. Everything wraps at 32 bits, where the result fits.
//
// A block of a paired panel is the outputs' own products, then both parts of each word.
constexpr int64_t paired_vectors(int64_t length) { return (1 + length / 2) * kVectors; }

template <bool Prefetches = true>
KC_INLINE inline U32* pair_block(Codes& weight, int64_t length, U32* panel) {
  U32 own[kVectors] = {};
  U32* target = panel + kVectors;
  for (int64_t k = 0; k < length; k += 4, weight.codes += kWordBytes, target += 2 * kVectors) {
    if constexpr (Prefetches) weight.prefetch_word(0);
    KC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const U32 word = weight.word(0, v), even = Dot<8>::part(word, 0), odd = Dot<8>::part(word, 1);
      own[v] = Dot<8>::add(own[v], even, odd);
      target[v] = even;
      target[kVectors + v] = odd;
    }
  }
  KC_UNROLL for (int v = 0; v < kVectors; ++v) panel[v] = own[v];
  return target;
}

// One block of R rows with a paired panel, which it steps past.
template <int R>
KC_INLINE inline void paired_sums(const U32*& panel, const char* block, int64_t pitch, int64_t length,
                                  U32 (&sums)[R][kVectors]) {
  for_each_register<R>([&](int r, int v) KC_INLINE {
    sums[r][v] = repeat_word(block + r * pitch + offsetof(BlockHeader, paired_start)) - panel[v];
  });
  panel += kVectors;
  const char* levels = block + sizeof(BlockHeader);
  const char* end = block + block_bytes<8>(length);
  do {
    KC_UNROLL for (int word = 0; word < 2; ++word, levels += 8, panel += 2 * kVectors) {
      for_each_register<R>([&](int r, int v) KC_INLINE {
        const U32 even = repeat_word(levels + r * pitch), odd = repeat_word(levels + r * pitch + 4);
        sums[r][v] = Dot<8>::add(sums[r][v], panel[v] | odd, panel[kVectors + v] | even);
      });
    }
  } while (levels != end);
}

#endif

}  // namespace matmul
}  // namespace
}  // namespace kc
