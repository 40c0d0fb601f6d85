// Attention's second pass: weights from the scores, and their sum of the values.
#pragma once

#include "kernels/attention/scorer.h"

namespace kc {
namespace {
namespace tiles {

// On one thread.
class Mixer {
 public:
  // A careful one takes one row, and leaves out the values that are hidden from it.
  Mixer(const Plan& plan, int64_t rows, Arena& scratch, bool careful = false)
      : plan_(plan), in_panels_(rows >= kPanel), careful_(careful), copy_(plan.v, in_panels_ || careful, scratch) {
    const int64_t floats = smaller(rows, plan.task_rows) * plan.width;
    totals_ = take<float>(scratch, floats);
    earlier_totals_ = take<float>(scratch, plan.widest() > kRun ? floats : 0);
  }

  // Writes `columns` of the task's rows. The thread's next task, if it is known, is prefetched.
  __attribute__((noinline)) void run(const Task& task, Span columns, const Tiles& tiles, const Task* next = nullptr) {
    begin_rows(task, columns, tiles);
    for (int64_t index = 0; index < task.blocks(); ++index) {
      const Coming coming = task.after_values(plan_, index, columns, next);
      copy_.forget();
      for (int row = 0; row < task.rows; row += kPanel) {
        Tile& tile = tiles.at(index, row);
        if (tile.seen.size() <= 0) continue;
        if (!in_panels_) {
          if (index + 1 < task.blocks()) tiles.fetch(index + 1);
          step_rows(task, task.block(index), tile, coming);
          continue;
        }
        const Matrix values = copy_.for_panels(tile.seen.begin, task.values, task.block(index), columns);
        coming.fetch(row / kPanel, ceil_div(task.rows, kPanel));
        if (next && !index && plan_.group == 1) next->queries(plan_, {row, row + kPanel}).fetch();
        step_panel(row, smaller(kPanel, task.rows - row), tile, values);
      }
    }
    with_float_type(plan_.out.dtype, [&](auto element) { finish<decltype(element)>(task); });
  }

 private:
  void begin_rows(const Task& task, Span columns, const Tiles& tiles) {
    columns_ = columns;
    width_ = whole_vectors(columns.size());
    has_runs_ = task.reach.size() > kRun;
    __builtin_memset(totals_, 0, task.rows * width_ * sizeof(float));
    if (has_runs_) __builtin_memset(earlier_totals_, 0, task.rows * width_ * sizeof(float));
    for (int r = 0; r < whole_vectors(task.rows); ++r)
      peaks_[r] = kNoPeak, sums_[r] = earlier_sums_[r] = 0, left_[r] = kRun;
    for (int64_t index = 0; index < task.blocks(); ++index)
      for (int r = 0; r < task.rows; r += in_panels_ ? kLanes : 1) {
        const Tile& tile = tiles.at(index, r);
        if (tile.seen.size() <= 0) continue;
        if (in_panels_)
          store(peaks_ + r, max_of(load(tile.peaks + r % kPanel), load(peaks_ + r)));
        else
          peaks_[r] = max_of<float>(tile.peaks[r], peaks_[r]);
      }
  }

  // Calls add(first key, keys) on pieces of `count` keys, within which no row's run ends. It counts down `left_`.
  template <class Add>
  KC_INLINE void in_runs(int row, int rows, int count, Add add) {
    for (int key = 0, keys; key < count; key += keys) {
      keys = count - key;
      if (has_runs_)
        for (int r = row; r < row + rows; ++r) keys = left_[r] < keys ? left_[r] : keys;
      add(key, keys);
      if (!has_runs_) return;
      int32_t fewest = kRun;
      for (int r = row; r < row + rows; ++r) fewest = left_[r] < fewest ? left_[r] : fewest;
      for (int r = row; !fewest && r < row + rows; ++r)
        if (!left_[r]) end_run(r);
    }
  }

  void end_run(int row) {
    float *totals = totals_ + row * width_, *earlier = earlier_totals_ + row * width_;
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(earlier + i, load(earlier + i) + load(totals + i));
      store(totals + i, F32{});
    }
    earlier_sums_[row] += sums_[row];
    sums_[row] = 0;
    left_[row] = kRun;
  }

  void step_panel(int row, int rows, Tile& tile, Matrix values) {
    in_runs(row, rows, tile.seen.size(), [&](int key, int keys) KC_INLINE {
      for (int lane = 0; lane < rows; lane += kLanes)
        (has_runs_ ? weigh<true, true> : weigh<true, false>)(tile.scores() + key * kPanel + lane, weights_ + lane, keys,
                                                             kPanel, load(peaks_ + row + lane), sums_ + row + lane,
                                                             left_ + row + lane);
      mix<float, false>({weights_, 1, kPanel, keys, totals_ + row * width_, width_, nullptr}, rows, values.from(key));
    });
  }

  void step_rows(const Task& task, Span block, Tile& tile, const Coming& next) {
    const Span seen = tile.seen;
    const int count = seen.size();
    const bool in_place = copy_.is_needless();
    const Matrix own = {task.values.data + columns_.begin * plan_.v.strides[3], task.values.step};
    const Matrix values = in_place ? own.from(seen.begin) : copy_.from(seen.begin, task.values, block, columns_);
    for (int i = 0; careful_ && i < count; ++i)
      if (tile.scores()[i] == kHidden)
        __builtin_memset(const_cast<char*>(values.from(i).data), 0, width_ * sizeof(float));
    for (int r = 0; r < task.rows; ++r)
      weigh<false, false>(tile.scores() + r * kPitch, weights_ + r * kPitch, ceil_div(count, kLanes), kLanes,
                          splat(peaks_[r]));
    const bool overlaps = in_place && next.covers(count, width_ * plan_.v.strides[3]);
    if (!overlaps) next.fetch();
    const Matrix coming = overlaps ? next.rows : values;
    in_runs(0, task.rows, count, [&](int key, int keys) KC_INLINE {
      for (int r = 0; has_runs_ && r < task.rows; ++r) {
        int counted = 0;
        for (int i = 0; i < keys; ++i) counted += read_as<int32_t>(weights_ + r * kPitch + key + i) > 0;
        left_[r] -= counted;
      }
      with_float_type(in_place ? plan_.v.dtype : kF32, [&](auto element) {
        mix<decltype(element), true>({weights_ + key, kPitch, 1, keys, totals_, width_, sums_}, task.rows,
                                     values.from(key), {coming.from(key), width_ * int64_t{sizeof element}, keys});
      });
    });
  }

  template <class Out>
  void finish(const Task& task) {
    Row row = task.first;
    for (int r = 0; r < task.rows; ++r, row.advance()) {
      const float *totals = totals_ + r * width_, *earlier = has_runs_ ? earlier_totals_ + r * width_ : nullptr;
      const float sum = earlier_sums_[r] + sums_[r], factor = sum == 0 ? 0.f : 1 / sum;
      Out* out = reinterpret_cast<Out*>(row.in(plan_.out)) + columns_.begin;
      F32 probe = {};
      for_each_vector(columns_.size(), [&](int64_t i, auto lanes) KC_INLINE {
        const F32 total = (earlier ? load(earlier + i) : F32{}) + load(totals + i);
        probe += total * 0.f;
        store(out + i, total * factor, lanes);
      });
      if (sum_lanes(probe) != 0 && sum == sum && !careful_) redo(row);
    }
  }

  // A weight of zero times a hidden value that is not finite is NaN. The row is done again without such values.
  __attribute__((cold, noinline)) void redo(const Row& row) const {
    Arena scratch;
    const Task task(plan_, row, 1);
    const Tiles tiles(plan_, 1, 1, scratch);
    Scorer(plan_, 1, scratch).run(task, {0, plan_.blocks}, tiles);
    Mixer(plan_, 1, scratch, true).run(task, columns_, tiles);
  }

  const Plan& plan_;
  const bool in_panels_, careful_;
  BlockCopy copy_;
  float *totals_, *earlier_totals_;  // of each row's present run, and of those before it

  Span columns_;
  int64_t width_;  // of a row of totals
  bool has_runs_;
  alignas(64) float weights_[kPanel * kPitch];
  float peaks_[kTaskRows], sums_[kTaskRows], earlier_sums_[kTaskRows];
  int32_t left_[kTaskRows];  // weights other than zero until a row's run ends
};

}  // namespace tiles
}  // namespace
}  // namespace kc
