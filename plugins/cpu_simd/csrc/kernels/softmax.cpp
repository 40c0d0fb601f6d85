#include "kernels/exponentials.h"

namespace kc {
namespace {

template <class Out>
void write_scaled(const float* values, float scale, Out* out, int64_t count, bool streaming) {
  write_row(out, count, streaming, [=](int64_t i, auto) KC_INLINE { return load(values + i) * scale; });
}

template <class In, class Out>
void softmax_rows(const View& x, Out* out) {
  const int64_t columns = width(x), rows = x.numel / columns, segments = ceil_div(columns, kSegment);
  const bool streaming = should_stream(x, 2);
  const Sharing sharing(rows, columns);
  parallel_for(rows, sharing.rows_work, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> reader(x, begin, scratch);
    Mass* parts = take<Mass>(scratch, segments);
    // A row too long to stage is exponentiated twice.
    float* kept = columns <= kLongestStagedRow ? take<float>(scratch, columns + kLanes) : nullptr;
    for (int64_t row = begin; row < end; ++row) {
      const In *source = reader.next(), *next = reader.upcoming();
      Out* target = out + row * columns;
      if (segments == 1) {
        write_scaled(kept, 1 / exponentiate<true>(source, columns, next, kept).sum, target, columns, streaming);
        continue;
      }
      sharing.for_each_segment(columns, [&](int64_t i, int64_t first, int64_t count) {
        float unused[kSegment];
        const In* upcoming = after_segment(source, first, columns, next);
        parts[i] = exponentiate<true>(source + first, count, upcoming, kept ? kept + first : unused);
      });
      const Mass whole = combined(parts, segments);
      sharing.for_each_segment(columns, [&](int64_t i, int64_t first, int64_t count) {
        float again[kSegment];
        if (!kept) exponentiate<true>(source + first, count, source + first, again);
        const float scale = __builtin_exp(parts[i].peak - whole.peak) / whole.sum;
        write_scaled(kept ? kept + first : again, scale, target + first, count, streaming);
      });
    }
  });
}

// Softmax down the columns of contiguous matrices, a panel of columns at a time. `x` may be `out`.
template <class T>
class ColumnSoftmax {
 public:
  ColumnSoftmax(int64_t length, int64_t columns)
      : columns_(columns), size_(length * columns), pitch_(columns < 32 && length >= 64 ? 16 * columns : columns) {
    rows_ = ceil_div(size_, pitch_);
    const int64_t fitting = max_of<int64_t>(32, kLongestStagedRow / 2 / rows_ / 32 * 32);
    panel_ = folded() ? pitch_ : smaller(columns, smaller(kWidestPanel, fitting));
  }

  void run(const T* x, T* out, int64_t numel) const {
    const int64_t panels = ceil_div(pitch_, panel_), padded = ceil_div(panel_, kLanes) * kLanes;
    const int64_t kept_pitch = rows_ <= kLongestStagedRow / padded ? padded : 0;  // zero: exponentiate twice
    parallel_for(numel / size_ * panels, kExpWork * numel, [&](int64_t begin, int64_t end, Arena& scratch) {
      float* kept = take<float>(scratch, rows_ * kept_pitch + padded);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % panels * panel_, start = task / panels * size_ + first;
        run_panel(x + start, out + start, smaller(panel_, pitch_ - first), kept, kept_pitch);
      }
    });
  }

 private:
  static constexpr int64_t kWidestPanel = 512, kRowsAhead = 8, kRowsInFloat = 32;

  // Rows too short to fill vectors are taken 16 at a time, as one; the last such row may be cut short.
  bool folded() const { return pitch_ != columns_; }

  template <class Value, class Merge>
  void unfold(Value* values, Merge merge) const {
    for (int64_t i = pitch_ - 1; i >= columns_; --i) values[i - columns_] = merge(values[i - columns_], values[i]);
    for (int64_t i = columns_; i < pitch_; ++i) values[i] = values[i - columns_];
  }

  void run_panel(const T* x, T* out, int64_t width, float* kept, int64_t kept_pitch) const {
    const int64_t padded = ceil_div(width, kLanes) * kLanes;
    const auto count_in = [&](int64_t row) { return smaller(width, size_ - row * pitch_); };
    float peaks[kWidestPanel], sums[kWidestPanel], scales[kWidestPanel];
    double totals[kWidestPanel];
    for (int64_t i = 0; i < padded; ++i) peaks[i] = kLowestPeak, sums[i] = 0, totals[i] = 0;

    for (int64_t row = 0; row < rows_; ++row) {
      const T *source = x + row * pitch_, *upcoming = row + kRowsAhead < rows_ ? source + kRowsAhead * pitch_ : source;
      for_each_vector(count_in(row), [&](int64_t i, auto lanes) KC_INLINE {
        prefetch(upcoming, i);
        store(peaks + i, max_of(filled(load(source + i, lanes), lanes, kLowestPeak), load(peaks + i)));
      });
    }
    if (folded()) unfold(peaks, max_of<float>);

    const auto exponentiate_row = [&](int64_t row) {
      const T* source = x + row * pitch_;
      float* target = kept + row * kept_pitch;
      for_each_vector(count_in(row), [&](int64_t i, auto lanes) KC_INLINE {
        const F32 v = filled(quick_exp(load(source + i, lanes) - load(peaks + i)), lanes, 0);
        store(target + i, v);
        store(sums + i, load(sums + i) + v);
      });
    };
    for (int64_t row = 0; row < rows_;) {
      for (const int64_t end = smaller(rows_, row + kRowsInFloat); row < end; ++row) exponentiate_row(row);
      for (int64_t i = 0; i < padded; ++i) totals[i] += sums[i], sums[i] = 0;
    }
    if (folded()) unfold(totals, [](double a, double b) { return a + b; });
    for (int64_t i = 0; i < padded; ++i) scales[i] = 1 / static_cast<float>(totals[i]);

    for (int64_t row = 0; row < rows_; ++row) {
      if (!kept_pitch) exponentiate_row(row);
      const float* values = kept + row * kept_pitch;
      write_row(out + row * pitch_, count_in(row), false, [&](int64_t i, auto) KC_INLINE {
        return load(values + i) * load(scales + i);
      });
    }
  }

  int64_t columns_, size_, pitch_, rows_, panel_;
};

void softmax(Call& call) {
  View x = call.tensor("x", kFloats);
  long long dim = call.integer("dim");
  const int rank = x.rank ? x.rank : 1;
  if (dim < -rank || dim >= rank) call.fail("dim must be from %d to %d, got %lld", -rank, rank - 1, dim);
  if (dim < 0) dim += rank;
  const View out = call.output_like(x);
  if (!x.numel) return;
  int64_t inner = 1;
  for (int d = dim + 1; d < x.rank; ++d) inner *= x.shape[d];
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    T* target = reinterpret_cast<T*>(out.data);
    if (inner == 1) {
      x.rank = smaller(x.rank, dim + 1);
      return with_row_type<T>([&](auto in) { softmax_rows<decltype(in)>(x, target); }, x);
    }
    const bool in_place = !is_contiguous(x);
    if (in_place) copy_rows(x, target);
    ColumnSoftmax<T>(x.shape[dim], inner).run(in_place ? target : reinterpret_cast<const T*>(x.data), target, x.numel);
  });
}

}  // namespace

KC_KERNEL("softmax", "x, dim=-1", softmax);

}  // namespace kc
