// Walking the rows (the last dimension) of a tensor of any rank, strides and float dtype.
#pragma once

#include "kernels/kernel.h"

namespace kc {

namespace KC_FLOAT_TARGET {
// Copies a strided block of rows into float32 rows that are `pitch` elements apart.
void gather_rows(DType dtype, const char* source, int64_t rows, int64_t step, int64_t columns, int64_t stride,
                 float* target, int64_t pitch);
}  // namespace KC_FLOAT_TARGET

namespace {

constexpr int64_t kLongestStagedRow = 1 << 18;  // elements: the most that a thread keeps between its passes

// The address of each row of a non-empty view in turn, from row `first`.
class RowCursor {
 public:
  __attribute__((noinline)) RowCursor(const View& view, int64_t first) : data_(view.data) {
    for (int d = view.rank - 2; d >= 0; --d) {
      if (view.shape[d] == 1) continue;
      if (rank_ && view.strides[d] == axes_[rank_ - 1].stride * axes_[rank_ - 1].size)
        axes_[rank_ - 1].size *= view.shape[d];
      else
        axes_[rank_++] = {view.shape[d], view.strides[d], 0};
    }
    if (!rank_) axes_[rank_++] = {1, 0, 0};
    for (int d = 0; d < rank_ && first; ++d) {
      axes_[d].index = first % axes_[d].size;
      first /= axes_[d].size;
      data_ += axes_[d].index * axes_[d].stride;
    }
  }

  char* next() {
    char* row = data_;
    for (int d = 0; d < rank_; ++d) {
      Axis& axis = axes_[d];
      if (++axis.index < axis.size) {
        data_ += axis.stride;
        break;
      }
      data_ -= (axis.size - 1) * axis.stride;
      axis.index = 0;
    }
    return row;
  }

  // The row that next() will give; after the last, the first.
  const char* upcoming() const { return data_; }

  // The coming run() rows are step() bytes apart.
  int64_t run() const { return axes_[0].size - axes_[0].index; }
  int64_t step() const { return axes_[0].stride; }

 private:
  struct Axis {
    int64_t size, stride, index;
  };
  char* data_;
  int rank_ = 0;
  Axis axes_[64];  // innermost first; each has at least two entries, and a tensor has under 2^63 elements
};

template <class T>
bool has_dense_rows(const View& view) {
  return view.dtype == dtype_of(T{}) && column_stride(view) == sizeof(T);
}

// Gives each row of a non-empty view as adjacent elements of type T, valid until the next one is asked for. Rows that
// are already so are read in place. Any others are copied, for which T must be float: with_row_type chooses it.
template <class T>
class RowReader {
 public:
  RowReader(const View& view, int64_t first_row, Arena& scratch)
      : cursor_(view, first_row), dtype_(view.dtype), columns_(width(view)), stride_(column_stride(view)) {
    if (has_dense_rows<T>(view)) return;
    // Neighbouring rows of a transposed tensor share cache lines, so they are copied together.
    if (cursor_.step() > 0 && cursor_.step() < stride_) block_ = smaller(16, view.numel / columns_);
    pitch_ = (ceil_div(columns_, 16) | 1) * 16;  // an odd number of cache lines spreads a block over the cache's sets
    buffer_ = take<float>(scratch, block_ * pitch_);
  }

  const T* next() {
    if (!buffer_) return reinterpret_cast<const T*>(cursor_.next());
    if (taken_ == ready_) refill();
    return reinterpret_cast<const T*>(buffer_ + taken_++ * pitch_);
  }

  // A row's worth of memory that is worth prefetching.
  const T* upcoming() const { return reinterpret_cast<const T*>(buffer_ ? (const char*)buffer_ : cursor_.upcoming()); }

 private:
  __attribute__((noinline)) void refill() {
    taken_ = 0;
    ready_ = smaller(block_, cursor_.run());
    const char* source = cursor_.next();
    for (int64_t row = 1; row < ready_; ++row) cursor_.next();
    KC_FLOAT_TARGET::gather_rows(dtype_, source, ready_, cursor_.step(), columns_, stride_, buffer_, pitch_);
  }

  RowCursor cursor_;
  DType dtype_;
  int64_t columns_, stride_;
  float* buffer_ = nullptr;
  int64_t block_ = 1, pitch_ = 0, ready_ = 0, taken_ = 0;
};

// Calls body with a value of the type to read all of `views` as: T if every one has dense rows of it, else float.
template <class T, class Body, class... Views>
void with_row_type(Body body, const Views&... views) {
  if ((has_dense_rows<T>(views) && ...)) return body(T{});
  return body(float{});
}

// Makes a non-empty view contiguous.
template <class Out>
void copy_rows(const View& x, Out* out) {
  const int64_t columns = width(x);
  parallel_for(x.numel / columns, x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<float> rows(x, begin, scratch);
    for (int64_t row = begin; row < end; ++row) convert(rows.next(), out + row * columns, columns);
  });
}

// Whether to stream the output of a kernel that reads or writes `tensors` tensors of this one's size.
inline bool should_stream(const View& out, int tensors) {
  return exceeds_caches(static_cast<double>(out.numel) * out.itemsize * tensors);
}

// A non-empty 1-D weight or bias, plus `offset`, as float32.
inline const float* float_vector(const View& view, float offset, Arena& scratch) {
  const float* values = RowReader<float>(view, 0, scratch).next();
  if (offset == 0) return values;
  float* shifted = take<float>(scratch, view.numel);
  for_each_vector(view.numel, [=](int64_t i, auto lanes) KC_INLINE {
    store(shifted + i, load(values + i, lanes) + offset, lanes);
  });
  return shifted;
}

// A checked optional vector, plus `offset`, as float32; or null.
inline const float* read_floats(Call& call, const char* name, int64_t length, float offset = 0) {
  const View view = call.optional_tensor(name, kFloats);
  if (view.name) call.require_shape(view, 1, &length);
  return view.name && length ? float_vector(view, offset, call.scratch) : nullptr;
}

}  // namespace
}  // namespace kc
