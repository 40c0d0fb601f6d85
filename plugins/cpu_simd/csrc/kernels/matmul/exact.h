// int8 rows times a dense int8 weight, exact at any length. A strip of the weight is rearranged as 8-bit codes, its
// products are summed in 32 bits, and the strips are added in double.
#pragma once

#include "kernels/matmul/floats.h"
#include "kernels/matmul/multiply.h"

namespace kc {
namespace {
namespace matmul {

constexpr int64_t kLongestBlock = 256, kStripBlocks = 2;

class ExactInput {
 public:
  // A few rows leave the time to reading the weight. If it runs along its outputs, that calls for shallow, wide strips.
  ExactInput(Arena& arena, int64_t rows, const Weight& weight)
      : depth_(weight.inputs),
        shallow_(rows <= kDotRows && runs_along_outputs(weight)),
        count_(ceil_div(depth_, shallow_ ? 32 : kLongestBlock)),
        length_(round_up(ceil_div(depth_, count_), 16)) {
    count_ = ceil_div(depth_, length_);
    blocks_ = take_rows<char>(arena, rows, product_or_most(count_, block_bytes<8>(length_)));
  }

  // Returns the sum of the row.
  int64_t set_row(int64_t row, const int8_t* values, int64_t stride) const {
    int64_t total = 0;
    char* block = blocks_[row];
    for (int64_t first = 0; first < depth_; first += length_, block += block_bytes<8>(length_)) {
      const int64_t count = smaller(length_, depth_ - first);
      int8_t copy[kLongestBlock];
      const int8_t* levels = values + first * stride;
      if (stride != 1 || count < length_) {
        for (int64_t k = 0; k < count; ++k) copy[k] = levels[k * stride];
        __builtin_memset(copy + count, 0, length_ - count);
        levels = copy;
      }
      int16_t sum = 0;  // 256 levels fit
      for (int64_t k = 0; k < length_; ++k) sum = static_cast<int16_t>(sum + levels[k]);
      write_block<8>(levels, static_cast<int>(length_), sum, 1, block);
      total += sum;
    }
    return total;
  }

  bool shallow() const { return shallow_; }
  int64_t count() const { return count_; }
  int64_t length() const { return length_; }
  Rows<const char> blocks(int64_t row, int64_t block) const {
    return {blocks_[row] + block * block_bytes<8>(length_), blocks_.pitch};
  }

 private:
  int64_t depth_;
  bool shallow_;
  int64_t count_, length_;
  Rows<char> blocks_;
};

// Four rows of 16 outputs become one word of codes.
KC_INLINE inline void interleave_rows(const char* source, int64_t stride, char* target) {
  typedef uint8_t Bytes __attribute__((vector_size(16)));
  const auto low = [](Bytes a, Bytes b) KC_INLINE {
    return Bytes{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3], a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
  };
  const auto high = [](Bytes a, Bytes b) KC_INLINE {
    return Bytes{a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                 a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
  };
  Bytes rows[4];
  KC_UNROLL for (int i = 0; i < 4; ++i) rows[i] = read_as<Bytes>(source + i * stride) ^ 0x80;
  const Bytes a = low(rows[0], rows[2]), b = low(rows[1], rows[3]);
  const Bytes c = high(rows[0], rows[2]), d = high(rows[1], rows[3]);
  write_as(target, low(a, b));
  write_as(target + 16, high(a, b));
  write_as(target + 32, low(c, d));
  write_as(target + 48, high(c, d));
}

// Writes one tile of codes for each 16 of `outputs`. What lies outside the weight keeps its earlier bytes: it meets
// levels of zero, or belongs to outputs that are dropped.
__attribute__((noinline)) inline void pack_strip(const Weight& weight, Range outputs, Range inputs, Rows<char> tiles) {
  const int64_t down = weight.input_stride, across = weight.output_stride;
  const char* source = weight.data + outputs.begin * across + inputs.begin * down;
  const int64_t width = outputs.size(), depth = inputs.size();
  int64_t whole_width = 0, whole_depth = 0;
  if (down == 1) {
    whole_width = width / 4 * 4, whole_depth = depth / 16 * 16;
    const int64_t ahead = inputs.end < weight.inputs          ? smaller(depth, weight.inputs - inputs.end)
                          : outputs.end + width <= weight.outputs ? width * across - inputs.begin
                                                                  : 0;
    for (int64_t n = 0; n < whole_width; n += 4) {
      const char* rows = source + n * across;
      char* target = tiles[n / kTile] + n % kTile * 4;
      for (int64_t k = 0; k < whole_depth; k += 16) {
        prefetch(rows, k / 16 % 4 * across + k + ahead);
        transpose_words(rows + k, across, target + k * kTile, kWordBytes, 0x80808080);
      }
    }
  } else if (across == 1) {
    whole_width = width / kTile * kTile, whole_depth = depth / 4 * 4;
    for (int64_t k = 0; k < whole_depth; k += 4) {
      const int64_t ahead = smaller(width > 128 ? 4 : 32, weight.inputs - inputs.begin - k - 4);
      for (int64_t n = 0; n < whole_width; n += kTile) {
        prefetch(source, (k + ahead + n / kTile % 4) * down + n);
        interleave_rows(source + k * down + n, down, tiles[n / kTile] + k * kTile);
      }
    }
  }
  for (int64_t n = whole_depth == depth ? whole_width : 0; n < width; ++n) {
    char* target = tiles[n / kTile] + n % kTile * 4;
    for (int64_t k = n < whole_width ? whole_depth : 0; k < depth; ++k)
      target[k / 4 * kWordBytes + k % 4] = static_cast<char>(source[n * across + k * down] ^ 0x80);
  }
}

// `sum_block` takes a block's address and the sums to fill.
template <int R, class SumBlock>
__attribute__((noinline)) void exact_tile(SumBlock sum_block, int64_t count, int64_t length, const char* block,
                                          Rows<double> out) {
  int32_t totals[R][kPanel] = {};
  for (; count; --count, block += block_bytes<8>(length)) {
    U32 sums[R][kVectors];
    sum_block(block, sums);
    for_each_register<R>([&](int r, int v) KC_INLINE {
      int32_t* total = totals[r] + v * kLanes;
      write_as(total, read_as<I32>(total) + ((I32)sums[r][v] >> __builtin_ctz(Dot<8>::kUnit)));
    });
  }
  for (int r = 0; r < R; ++r) {
    double* target = out[r];
#pragma GCC unroll 1  // unrolled first, it would not be vectorized
    for (int n = 0; n < kPanel; ++n) target[n] += totals[r][n];
  }
}

inline void exact_panel(Codes codes, int64_t count, int64_t length, Rows<const char> x, int64_t rows,
                        Rows<double> out) {
  const auto run = [&](auto sum_block) KC_INLINE {
    for_each_row_tile<kDotRows>(rows, [&](int64_t row, auto size) KC_INLINE {
      exact_tile<size.value>(sum_block, count, length, x[row], out.from(row));
    });
  };
  const int64_t pitch = x.pitch;
  if constexpr (kPairsProducts) {
    if (rows > kDotRows) {
      U32 panel[kStripBlocks * paired_vectors(kLongestBlock)];
      U32* target = panel;
      for (int64_t i = 0; i < count; ++i) target = pair_block(codes, length, target);
      const U32* next = panel;
      return run([=](const char* block, auto& sums) mutable KC_INLINE {
        paired_sums(next, block, pitch, length, sums);
      });
    }
  }
  run([=](const char* block, auto& sums) mutable KC_INLINE { block_sums<8>(codes, block, pitch, length, sums); });
}

// For a row or two and a weight whose inputs are adjacent, rearranging the weight would cost more than the product.
// Here the lanes run along the inputs instead, and the row is laid out to match.
class InputLanes {
 public:
  static constexpr int kParts = Dot<8>::kParts, kMostRows = kParts == 1 ? 6 : 2;

  InputLanes(Arena& arena, const ExactInput& input, int64_t row) {
    const int64_t words = input.length() / 4, count = ceil_div(input.count() * words, kLanes) * kParts;
    vectors_ = take<U32>(arena, count);
    __builtin_memset(vectors_ + count - kParts, 0, kParts * sizeof(U32));
    for (int64_t b = 0; b < input.count(); ++b) {
      const char* block = input.blocks(row, b).data;
      start_ += read_as<BlockHeader>(block).start / Dot<8>::kUnit;
      for (uint64_t i = 0, word = b * words; i < uint64_t(words); ++i, ++word)
        for (int part = 0; part < kParts; ++part)
          __builtin_memcpy(reinterpret_cast<char*>(vectors_ + word / kLanes * kParts + part) + word % kLanes * 4,
                           block + sizeof(BlockHeader) + (i * kParts + part) * 4, 4);
    }
  }
  InputLanes() = default;

  // The row's products with four outputs from `first`, or as many as there are.
  void multiply(const Weight& weight, int64_t first, double* out) const {
    constexpr int64_t kBytes = sizeof(U32), kRun = 8192 / Dot<8>::kUnit;  // a step adds under 2^17 units to a lane
    const int64_t whole = weight.inputs / kBytes, rest = weight.inputs % kBytes;
    const int64_t ahead = first + 8 <= weight.outputs ? 4 * weight.output_stride : 0;
    const char* rows[4];
    KC_UNROLL for (int i = 0; i < 4; ++i) {
      rows[i] = weight.data + smaller(first + i, weight.outputs - 1) * weight.output_stride;
      out[i] = static_cast<double>(start_);
    }
    for (int64_t k = 0; k < whole + (rest != 0);) {
      U32 sums[4] = {};
      const auto add = [&](int i, U32 values) KC_INLINE {
        KC_UNROLL for (int part = 0; part < kParts; ++part)
          sums[i] = Dot<8>::add(sums[i], Dot<8>::part(values ^ 0x80808080, part), vectors_[k * kParts + part]);
      };
      for (const int64_t end = smaller(whole, k + kRun); k < end; ++k) {
        KC_UNROLL for (int i = 0; i < 4; ++i) {
          prefetch(rows[i], k * kBytes + ahead);
          add(i, read_as<U32>(rows[i] + k * kBytes));
        }
      }
      if (k == whole && rest) {
        KC_UNROLL for (int i = 0; i < 4; ++i) add(i, read_first<U32>(rows[i] + k * kBytes, static_cast<int>(rest)));
        ++k;
      }
      KC_UNROLL for (int i = 0; i < 4; ++i) {
        const I32 lanes = (I32)sums[i] >> __builtin_ctz(Dot<8>::kUnit);
        int64_t total = 0;
        for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
        out[i] += static_cast<double>(total);
      }
    }
  }

 private:
  U32* vectors_ = nullptr;
  int64_t start_ = 0;
};

template <class Finish>
void stream_exact(const Weight& weight, const ExactInput& input, Range rows, Range outputs, Arena& scratch,
                  const Finish& finish) {
  constexpr int64_t kWidth = 64;
  InputLanes lanes[InputLanes::kMostRows];
  double sums[InputLanes::kMostRows][kWidth];
  for (int64_t r = 0; r < rows.size(); ++r) lanes[r] = InputLanes(scratch, input, rows.begin + r);
  for (int64_t first = outputs.begin; first < outputs.end; first += kWidth) {
    const int64_t count = smaller(kWidth, outputs.end - first);
    for (int64_t n = 0; n < count; n += 4)
      for (int64_t r = 0; r < rows.size(); ++r) lanes[r].multiply(weight, first + n, sums[r] + n);
    for (int64_t r = 0; r < rows.size(); ++r) finish(rows.begin + r, first, count, sums[r]);
  }
}

// Calls finish(row, first output, count, double* sums) for each run of a row's outputs, from every thread.
template <class Finish>
void parallel_exact(const Weight& weight, const ExactInput& input, int64_t rows, const Finish& finish) {
  const int64_t length = input.length(), depth = kStripBlocks * length;
  parallel_pieces(rows, weight.outputs, product_work(weight, rows), [&](Range these, Range outputs, Arena& scratch) {
    if (weight.input_stride == 1 && these.size() <= InputLanes::kMostRows)
      return stream_exact(weight, input, these, outputs, scratch, finish);
    const int64_t widest = input.shallow() ? 2048 : runs_along_outputs(weight) ? 64 : kPanel;
    const int64_t width = smaller(widest, round_up(outputs.size(), kPanel));
    const Rows<char> tiles = take_rows<char>(scratch, width / kTile, depth * kTile);
    const Rows<double> sums = take_rows<double>(scratch, these.size(), width);
    __builtin_memset(tiles.data, 0, width / kTile * tiles.pitch);
    for (int64_t first = outputs.begin; first < outputs.end; first += width) {
      const Range strip = {first, smaller(first + width, outputs.end)};
      __builtin_memset(sums.data, 0, these.size() * sums.pitch * sizeof(double));
      for (int64_t block = 0; block < input.count(); block += kStripBlocks) {
        pack_strip(weight, strip, {block * length, smaller(block * length + depth, weight.inputs)}, tiles);
        for (int64_t n = 0; n < strip.size(); n += kPanel)
          exact_panel(Codes(tiles[n / kTile], tiles.pitch), smaller(kStripBlocks, input.count() - block), length,
                      input.blocks(these.begin, block), these.size(), sums.from(0, n));
      }
      for (int64_t r = 0; r < these.size(); ++r) finish(these.begin + r, first, strip.size(), sums[r]);
    }
  });
}

}  // namespace matmul
}  // namespace
}  // namespace kc
