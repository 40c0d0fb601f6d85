// Reading a matrix by columns, with one of its rows in each lane.
//
// A dot product that runs along the lanes sums in another order than a register-blocked product does. With the rows in
// the lanes, a few vectors times a matrix give the very bits that they would give among many.
#pragma once

#include "simd/vector.h"

namespace kc {
namespace {

// kCount adjacent columns of kLanes rows.
template <class T>
class Columns {
 public:
  static constexpr int kCount = __is_same(T, BF16) ? 8 : 4;

  // row(i) is the address of row i's first column.
  template <class Row>
  KC_INLINE void read(Row row) {
    const F32 a = quads(row, 0), b = quads(row, 1), c = quads(row, 2), d = quads(row, 3);
    const F32 low_ac = zip_quads_low(a, c), low_bd = zip_quads_low(b, d);
    const F32 high_ac = zip_quads_high(a, c), high_bd = zip_quads_high(b, d);
    words_[0] = zip_quads_low(low_ac, low_bd), words_[1] = zip_quads_high(low_ac, low_bd);
    words_[2] = zip_quads_low(high_ac, high_bd), words_[3] = zip_quads_high(high_ac, high_bd);
  }

  KC_INLINE F32 operator[](int column) const {
    if constexpr (kCount == 4) return words_[column];
    const U32 pair = (U32)words_[column / 2];
    return (F32)(column % 2 ? pair & 0xffff0000 : pair << 16);
  }

 private:
  // Four words of every fourth row. Pairs of bfloat16 are transposed as they are, which halves the shuffles.
  template <class Row>
  static KC_INLINE F32 quads(Row row, int first) {
    if constexpr (__is_same(T, F16)) {
      typedef uint64_t Runs __attribute__((vector_size(sizeof(U16))));
      Runs runs = {};
#pragma GCC unroll 4
      for (int i = 0; i < kLanes / 4; ++i) runs[i] = read_as<uint64_t>(row(first + 4 * i));
      return from_half((U16)runs);
    } else {
      return read_quads([=](int i) KC_INLINE { return row(first + 4 * i); });
    }
  }

  F32 words_[4];
};

// Count rows that are `step` bytes apart, read from left to right.
template <int Count>
class EvenRows {
 public:
  KC_INLINE EvenRows(const char* first, int64_t step) : step_(step), three_steps_(3 * step) {
#pragma GCC unroll 8
    for (int i = 0; i < Count / 4; ++i) fourths_[i] = first + 4 * i * step;
  }

  KC_INLINE const char* operator[](int row) const {
    return fourths_[row / 4] + (row % 4 == 3 ? three_steps_ : row % 4 * step_);
  }

  // The compiler is kept from giving each row an address of its own, which would not fit the registers.
  KC_INLINE void advance(int bytes) {
#pragma GCC unroll 8
    for (int i = 0; i < Count / 4; ++i) {
      fourths_[i] += bytes;
      asm("" : "+r"(fourths_[i]));
    }
  }

 private:
  const char* fourths_[Count / 4];
  int64_t step_, three_steps_;
};

// The same, where there are only `count`: the last one is repeated.
template <int Count>
class FewerRows {
 public:
  KC_INLINE FewerRows(const char* first, int64_t step, int64_t count) {
    for (int i = 0; i < Count; ++i) rows_[i] = first + smaller(i, count - 1) * step;
  }

  KC_INLINE const char* operator[](int row) const { return rows_[row] + offset_; }
  KC_INLINE void advance(int bytes) { offset_ += bytes; }

 private:
  const char* rows_[Count];
  int64_t offset_ = 0;
};

// For each of `count` columns k in turn, adds x[r][k] times that column to sums[r]. The matrix has Vectors * kLanes
// rows, and those of x are `pitch` apart. A step is Columns<T>::kCount columns, and `count` is whole steps.
template <class T, class Matrix, int Rows, int Vectors, class EachStep>
KC_INLINE inline void add_columns(Matrix matrix, int64_t count, const float* x, int64_t pitch,
                                  F32 (&sums)[Rows][Vectors], EachStep each_step) {
  for (int64_t k = 0; k < count; k += Columns<T>::kCount, matrix.advance(Columns<T>::kCount * sizeof(T))) {
    each_step();
    Columns<T> columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v].read([&](int row) KC_INLINE { return matrix[v * kLanes + row]; });
#pragma GCC unroll 8
    for (int i = 0; i < Columns<T>::kCount; ++i)
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const F32 factor = splat(x[r * pitch + k + i]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] = mul_add(factor, columns[v][i], sums[r][v]);
      }
  }
}

}  // namespace
}  // namespace kc
