// How attention's work is cut into tasks and blocks, and what both of its passes share.
#pragma once

#include "kernels/attention.h"
#include "kernels/attention/tiles.h"

namespace kc {
namespace {
namespace tiles {

constexpr int kBlock = 64;               // keys
constexpr int kPitch = kBlock + kLanes;  // of a row of scores or biases, with room for a last vector
constexpr int kTaskRows = 128;           // enough to repay the copy of a block, and few enough to stay in cache
constexpr int kRun = 1024;               // weights in a chain, so that its error does not grow with the keys
constexpr int kSlice = 32;               // columns of the values: the least that a thread takes
constexpr int64_t kWantedTasks = 16;     // for which tasks are made of fewer rows
constexpr int64_t kMostScores = 1 << 20;  // of a task, unless one panel has more
constexpr float kNoPeak = -__FLT_MAX__;  // finite, so that a hidden score minus it is not NaN

inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Span within(Span other) const { return {larger(begin, other.begin), smaller(end, other.end)}; }
};

inline Span part_of(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// Rows that are worth prefetching. No other memory is: a prefetch from a page that was never touched is slow.
struct Coming {
  Matrix rows;
  int64_t count, bytes;

  Coming(const View& view, Matrix all, Span keys)
      : rows(all.from(keys.begin)),
        count(keys.size()),
        bytes(view.strides[3] == (view.dtype == kF32 ? 4 : 2) ? view.shape[3] * view.strides[3] : 0) {}

  Coming only(const View& view, Span columns) const {
    Coming some = *this;
    if (bytes) some.rows.data += columns.begin * view.strides[3], some.bytes = columns.size() * view.strides[3];
    return some;
  }

  bool covers(int64_t other_count, int64_t other_bytes) const { return count >= other_count && bytes >= other_bytes; }

  void fetch(int64_t part = 0, int64_t parts = 1) const {
    const Span these = part_of(count, part, parts);
    for (int64_t row = these.begin; row < these.end; ++row)
      for (int64_t byte = 0; byte < bytes; byte += 64) prefetch(rows.data, row * rows.step + byte);
  }
};

template <class T>
__attribute__((noinline)) void copy_rows_of(Matrix source, int64_t stride, int64_t rows, int64_t count, float* target,
                                            int64_t pitch, float factor) {
  for (int64_t row = 0; row < rows; ++row, target += pitch) {
    const T* from = source.row<T>(row);
    if (stride == sizeof(T)) {
      for_each_vector(count,
                      [=](int64_t i, auto lanes) KC_INLINE { store(target + i, load(from + i, lanes) * factor); });
      continue;
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      T values[kLanes] = {};
      for (int j = 0; j < smaller(kLanes, count - i); ++j)
        values[j] = read_as<T>(source.from(row).data + (i + j) * stride);
      store(target + i, load(values) * factor);
    }
  }
}

// Copies `rows` runs of `count` elements along a view's last dimension into float32, padded to whole vectors.
inline void copy_rows(const View& view, const char* source, int64_t rows, int64_t count, float* target, int64_t pitch,
                      float factor = 1) {
  const auto copy =
      view.dtype == kF32 ? copy_rows_of<float> : view.dtype == kBF16 ? copy_rows_of<BF16> : copy_rows_of<F16>;
  copy({source, view.strides[2]}, view.strides[3], rows, count, target, pitch, factor);
}

// The scores of a panel, or of all of a few rows, for a block of keys. They follow this header.
struct alignas(64) Tile {
  float peaks[kPanel];
  Span seen;  // the keys that have scores: no row sees the others

  float* scores() { return reinterpret_cast<float*>(this + 1); }
};

// How the work is cut. A task is some rows of a key head.
struct Plan : Attention {
  explicit Plan(const Attention& given) : Attention(given) {
    const int64_t heads = q.shape[0] * k.shape[1];
    while (task_rows > 2 * kPanel && heads * ceil_div(rows, task_rows) < kWantedTasks) task_rows /= 2;
    while (task_rows > kPanel && task_rows * widest() > kMostScores) task_rows /= 2;
    row_blocks = ceil_div(rows, task_rows);
    tasks = heads * row_blocks;
    blocks = larger(1, ceil_div(widest(), kBlock));
  }

  // The keys that causality and the window leave to a query.
  Span band(int64_t query) const {
    const int64_t after = keys - queries + query + 1;
    return {window && window < after ? after - window : 0, causal ? after : keys};
  }

  // The most keys that a task's rows reach.
  int64_t widest() const { return smaller(keys - band(0).begin, window && causal ? window + task_rows : keys); }

  const int64_t queries = q.shape[2], keys = k.shape[2], group = q.shape[1] / k.shape[1];
  const int64_t dim = ceil_div(whole_vectors(q.shape[3]), 8) * 8, width = whole_vectors(v.shape[3]);
  const int64_t rows = queries * group;  // of a key head; row r is query r / group
  int64_t task_rows = kTaskRows, row_blocks, tasks, blocks;
};

// The tiles of some tasks, each of `rows` rows at most.
class Tiles {
 public:
  Tiles(const Plan& plan, int64_t rows, int64_t tasks, Arena& scratch)
      : panels_(ceil_div(smaller(rows, plan.task_rows), kPanel)),
        bytes_(sizeof(Tile) + ceil_div(rows < kPanel ? rows * kPitch : kPanel * kBlock, 16) * 64),
        task_bytes_(plan.blocks * panels_ * bytes_),
        data_(static_cast<char*>(scratch.take(tasks, task_bytes_))) {}

  Tiles of_task(int64_t task) const {
    Tiles own = *this;
    own.data_ += task * task_bytes_;
    return own;
  }

  Tile& at(int64_t block, int row) const {
    return *reinterpret_cast<Tile*>(data_ + (block * panels_ + row / kPanel) * bytes_);
  }

  // Another thread may have written it.
  void fetch(int64_t block) const {
    for (int64_t byte = 0; byte < bytes_; byte += 64) prefetch(data_, block * panels_ * bytes_ + byte);
  }

 private:
  int64_t panels_, bytes_, task_bytes_;
  char* data_;
};

// A query of a query head. `key_head` counts through all samples, and `row` through the plan's rows.
struct Row {
  Row(const Plan& plan, int64_t key_head, int64_t row)
      : sample(key_head / plan.k.shape[1]),
        head(key_head % plan.k.shape[1]),
        group(plan.group),
        query(row / group),
        member(row % group) {}

  char* in(const View& view) const { return address(view, sample, head * group + member, query); }

  void advance() {
    if (++member < group) return;
    member = 0;
    ++query;
  }

  int64_t sample, head, group, query, member;
};

// The rows of a task, and the keys that they reach.
struct Task {
  Task(const Plan& plan, const Row& first, int rows)
      : first(first),
        rows(rows),
        reach{plan.band(first.query).begin, plan.band(first.query + (first.member + rows - 1) / plan.group).end},
        keys{address(plan.k, first.sample, first.head, 0), plan.k.strides[2]},
        values{address(plan.v, first.sample, first.head, 0), plan.v.strides[2]} {}

  // The last rows see the most keys, and a long task is better begun early.
  static Task at(const Plan& plan, int64_t index) {
    const int64_t row = (plan.row_blocks - 1 - index % plan.row_blocks) * plan.task_rows;
    return {plan, Row(plan, index / plan.row_blocks, row), static_cast<int>(smaller(plan.task_rows, plan.rows - row))};
  }

  int64_t blocks() const { return ceil_div(larger(0, reach.size()), kBlock); }
  Span block(int64_t index) const {
    return reach.within({reach.begin + index * kBlock, reach.begin + (index + 1) * kBlock});
  }

  // For a group of one, where rows are evenly spaced.
  Coming queries(const Plan& plan, Span these) const {
    return {plan.q, {first.in(plan.q), plan.q.strides[2]}, these.within({0, rows})};
  }

  // What is read after block `index` of some `scored` ones: the next, or if those are all, the first of the values.
  Coming after_keys(const Plan& plan, int64_t index, Span scored) const {
    if (index + 1 < smaller(scored.end, blocks())) return {plan.k, keys, block(index + 1)};
    return {plan.v, values, scored.size() < blocks() ? Span{} : block(0)};
  }
  Coming after_values(const Plan& plan, int64_t index, Span columns, const Task* next) const {
    if (index + 1 < blocks() || !next) return Coming(plan.v, values, block(index + 1)).only(plan.v, columns);
    return {plan.k, next->keys, next->block(0)};
  }

  Row first;
  int rows;
  Span reach;
  Matrix keys, values;
};

// Some columns of a block of keys or values, as float32.
class BlockCopy {
 public:
  // An odd number of cache lines spreads the rows over the cache's sets.
  BlockCopy(const View& view, bool always, Arena& scratch)
      : view_(view), pitch_((ceil_div(view.shape[3], 16) | 1) * 16) {
    if (!always && view.strides[3] == (view.dtype == kF32 ? 4 : 2) && view.shape[3] % kWhole == 0) return;
    data_ = take<float>(scratch, (kBlock + 8) * pitch_);
    __builtin_memset(data_, 0, (kBlock + 8) * pitch_ * sizeof(float));
  }

  bool is_needless() const { return !data_; }

  // For panels, which read up to three rows more than the block has.
  Matrix for_panels(int64_t key, Matrix source, Span block, Span columns) {
    const bool is_dense = view_.dtype == kF32 && view_.strides[3] == 4 && source.step == 4 * view_.shape[3];
    if (!is_dense || view_.shape[3] % kWhole || block.end + 3 > view_.shape[2])
      return from(key, source, block, columns);
    return {source.from(key).data + 4 * columns.begin, source.step};
  }

  // The rows from `key` on. Those of `block` are copied, unless they are the last ones that were.
  Matrix from(int64_t key, Matrix source, Span block, Span columns) {
    if (!copied_)
      copy_rows(view_, source.from(block.begin).data + columns.begin * view_.strides[3], block.size(), columns.size(),
                data_, pitch_);
    copied_ = true;
    return Matrix{reinterpret_cast<char*>(data_), pitch_ * 4}.from(key - block.begin);
  }

  void forget() { copied_ = false; }

 private:
  static constexpr int kWhole = kLanes < 8 ? 8 : kLanes;

  const View& view_;
  const int64_t pitch_;
  float* data_ = nullptr;
  bool copied_ = false;
};

}  // namespace tiles
}  // namespace
}  // namespace kc
