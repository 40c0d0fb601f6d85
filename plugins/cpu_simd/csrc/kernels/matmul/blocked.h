// The products of training, between many rows and many columns. Each is threaded, and needs the GIL.
//
// A block of the right-hand side is unpacked to float32 in the second cache, and every row passes over it. Rows are
// listed by address, so those that do not count can be left out. The shapes alone decide the order of the sums.
#pragma once

#include "kernels/matmul/tiles.h"
#include "kernels/rows.h"

namespace kc {

// Rows of adjacent elements, anywhere in memory.
struct RowList {
  char** at;
  int64_t count, width;
  DType dtype;
  int itemsize;
  KC_INLINE RowList part(int64_t first, int64_t rows) const { return {at + first, rows, width, dtype, itemsize}; }
};

// `rows` get the product times `scale`, plus either `bias` or `start`. That may be `rows` themselves.
struct Destination {
  RowList rows;
  const float* bias = nullptr;
  const RowList* start = nullptr;
  float scale = 1;
};

namespace KC_FLOAT_TARGET {
void times_transposed_weight(const RowList& a, const Weight& weight, const Destination& out);  // a @ weight.T
void times_weight(const RowList& a, const Weight& weight, const Destination& out);             // a @ weight
void transposed_times(const RowList& a, const RowList& b, const Destination& out);             // a.T @ b
// One output's weights as float32, with room for whole panels.
void read_weight_row(const Weight& weight, int64_t output, float* target);
}  // namespace KC_FLOAT_TARGET

namespace {
namespace matmul {

inline RowList even_rows(Arena& arena, void* data, int64_t count, int64_t width, int64_t step, DType dtype = kF32) {
  const RowList rows = {take<char*>(arena, count), count, width, dtype, dtype == kF32 ? 4 : 2};
  for (int64_t row = 0; row < count; ++row) rows.at[row] = static_cast<char*>(data) + row * step;
  return rows;
}

inline RowList scratch_rows(Arena& arena, int64_t count, int64_t width) {
  const Rows<float> rows = take_rows<float>(arena, count, width);
  return even_rows(arena, rows.data, count, width, rows.pitch * sizeof(float));
}

inline int64_t row_count(const View& view) {
  int64_t count = 1;
  for (int d = 0; d + 1 < view.rank; ++d) count = product_or_most(count, view.shape[d]);
  return count;
}

// A view's rows, or a copy of them if their elements are not adjacent.
inline RowList list_rows(Arena& arena, const View& view) {
  const int64_t count = row_count(view), columns = width(view);
  if (!view.numel) return even_rows(arena, view.data, count, columns, 0, view.dtype);
  if (column_stride(view) != view.itemsize) {
    float* copy = take<float>(arena, view.numel);
    copy_rows(view, copy);
    return even_rows(arena, copy, count, columns, columns * sizeof(float));
  }
  const RowList rows = {take<char*>(arena, count), count, columns, view.dtype, view.itemsize};
  RowCursor cursor(view, 0);
  for (int64_t row = 0; row < count; ++row) rows.at[row] = cursor.next();
  return rows;
}

template <class Wanted>
RowList chosen_rows(Arena& arena, const RowList& rows, const Wanted& wanted) {
  RowList chosen = {take<char*>(arena, rows.count), 0, rows.width, rows.dtype, rows.itemsize};
  for (int64_t row = 0; row < rows.count; ++row)
    if (wanted(row)) chosen.at[chosen.count++] = rows.at[row];
  return chosen;
}

inline RowList output_rows(Call& call, const View& like, int64_t columns) {
  return list_rows(call.scratch, call.output(like.dtype, like.rank, shape_with_width(call.scratch, like, columns)));
}

// `outputs` begin at a multiple of kTile.
inline Weight some_outputs(Weight weight, Range outputs) {
  const int64_t bytes = weight.bits ? weight.groups * weight.group_size * weight.bits / 8 : weight.output_stride;
  weight.data += outputs.begin * bytes;
  if (weight.bits) weight.scales += outputs.begin * weight.groups;
  weight.outputs = outputs.size();
  return weight;
}

inline void write_floats(const float* values, const RowList& rows, int64_t row, Range columns) {
  with_float_type(rows.dtype, [&](auto element) {
    convert(values, reinterpret_cast<decltype(element)*>(rows.at[row]) + columns.begin, columns.size());
  });
}

// Writes the sum of the rows to the one row of `out`.
inline void sum_rows(const RowList& rows, const Destination& out) {
  Arena scratch;
  float one = 1;
  KC_FLOAT_TARGET::transposed_times(even_rows(scratch, &one, rows.count, 1, 0), rows, out);
}

}  // namespace matmul
}  // namespace
}  // namespace kc
