// Attention in two passes over blocks of keys: all of a row's scores and their peak, then its weights and values.
//
// A row's bits depend only on its query and on the keys and values that it sees, in their order. A score is one chain
// over the features. Weights, and weights times values, are chains over the keys, which a weight of zero leaves as they
// are, and which start afresh after each kRun other weights. So blocks, panels and tasks may be cut anywhere.
//
// The query heads that share a key head are rows of one problem, so a key is read once for all of them. Many rows are
// scored a panel at a time against float32 copies of the keys; a few are scored against the keys in place.
#include "kernels/attention.h"

#include <sched.h>

#include "kernels/attention_tiles.h"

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
  with_float_type(view.dtype, [&](auto element) {
    copy_rows_of<decltype(element)>({source, view.strides[2]}, view.strides[3], rows, count, target, pitch, factor);
  });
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

// The first pass, on one thread.
class Scorer {
 public:
  Scorer(const Plan& plan, int64_t rows, Arena& scratch)
      : plan_(plan), in_panels_(rows >= kPanel), copy_(plan.k, in_panels_, scratch) {
    const int64_t held = in_panels_ ? ceil_div(smaller(rows, plan.task_rows), kPanel) * kPanel : rows;
    queries_ = take<float>(scratch, held * plan.dim);
    staging_ = in_panels_ ? take<float>(scratch, kLanes * plan.dim) : queries_;
    __builtin_memset(staging_, 0, (in_panels_ ? kLanes : rows) * plan.dim * sizeof(float));
    if (plan.mask.data) biases_ = take<float>(scratch, smaller(held, kPanel) * kPitch);
  }

  __attribute__((noinline)) void run(const Task& task, Span blocks, const Tiles& tiles) {
    begin_rows(task.first, task.rows);
    for (int64_t index = blocks.begin; index < smaller(blocks.end, task.blocks()); ++index) {
      const Span block = task.block(index);
      const Coming coming = task.after_keys(plan_, index, blocks);
      copy_.forget();
      for (int row = 0; row < task.rows; row += kPanel) {
        const int count = smaller(kPanel, task.rows - row);
        Tile& tile = tiles.at(index, row);
        tile.seen = block.within({bands_[row].begin, bands_[row + count - 1].end});
        if (tile.seen.size() > 0 && biases_) tile.seen = read_mask(row, count, tile.seen);
        if (tile.seen.size() <= 0) continue;
        if (!in_panels_) {
          step_rows(task, block, tile, coming);
          continue;
        }
        const Matrix keys = copy_.for_panels(tile.seen.begin, task.keys, block, {0, plan_.k.shape[3]});
        coming.fetch(row / kPanel, ceil_div(task.rows, kPanel));
        step_panel(row, count, keys, tile);
      }
    }
  }

 private:
  void begin_rows(Row row, int rows) {
    const int64_t dim = plan_.dim;
    const int lanes = in_panels_ ? ceil_div(rows, kPanel / 2) * (kPanel / 2) : rows;
    const float* staged[kLanes];
    // Lanes beyond the last row repeat it.
    for (int r = 0; r < lanes; ++r) {
      if (r && r < rows) row.advance();
      bands_[r] = plan_.band(row.query);
      if (biases_) masks_[r] = row.in(plan_.mask);
      float* query = staging_ + (in_panels_ ? r % kLanes : r) * dim;
      const bool in_one_copy = in_panels_ && plan_.group == 1 && r - r % kLanes + kLanes <= rows;
      if (!in_one_copy || r % kLanes == 0)
        copy_rows(plan_.q, row.in(plan_.q), in_one_copy ? kLanes : 1, plan_.q.shape[3], query, dim, plan_.scale);
      staged[r % kLanes] = query;
      if (!in_panels_ || r % kLanes != kLanes - 1) continue;
      float* panel = queries_ + r / kPanel * kPanel * dim + r % kPanel / kLanes * kLanes;
      merge_transposed(staged, dim, panel, [](F32, F32 features) { return features; });
    }
  }

  // Reads the mask as biases. Returns the span without the keys at its ends that no row sees.
  Span read_mask(int row, int rows, Span span) {
    const View& mask = plan_.mask;
    const int count = span.size();
    I32 seen[kBlock / kLanes] = {}, changed[kBlock / kLanes] = {};
    for (int r = 0; r < kPanel; ++r) {
      if (r >= rows || (r && masks_[row + r] == masks_[row + r - 1])) {
        bias_rows_[r] = bias_rows_[r - 1];
        continue;
      }
      const char* source = masks_[row + r] + span.begin * mask.strides[3];
      float* biases = biases_ + r * kPitch;
      bias_rows_[r] = biases;
      // A block's rows lie too far apart for the hardware to foresee the next one's.
      for (int i = 0; i < smaller(kBlock, plan_.keys - span.end); i += 16)
        prefetch(source, (count + i) * mask.strides[3]);
      if (mask.dtype != kBool)
        copy_rows(mask, source, 1, count, biases, 0);
      else
        read_flags(source, mask.strides[3], count, biases);
      for (int i = 0; i * kLanes < count; ++i) {
        seen[i] |= load(biases + i * kLanes) != kHidden;
        changed[i] |= (I32)load(biases + i * kLanes);
      }
    }
    const auto at = [](const I32* flags, int i) {
      return read_as<int32_t>(reinterpret_cast<const char*>(flags) + 4 * i);
    };
    int begin = 0, end = count, any = 0;
    while (begin < end && !at(seen, begin)) ++begin;
    while (begin < end && !at(seen, end - 1)) --end;
    for (int i = begin; i < end; ++i) any |= at(changed, i);
    has_bias_ = any;
    for (const float*& biases : bias_rows_) biases += begin;
    return {span.begin + begin, span.begin + end};
  }

  static void read_flags(const char* __restrict flags, int64_t stride, int count, float* __restrict biases) {
    const auto bias = [](char flag) { return flag ? 0 : 0xff800000; };
    if (stride == 1)
      for (int i = 0; i < count; ++i) write_as<uint32_t>(biases + i, bias(flags[i]));
    else
      for (int i = 0; i < count; ++i) write_as<uint32_t>(biases + i, bias(flags[i * stride]));
  }

  __attribute__((noinline)) void cap(float* scores, int count, int step) const {
    const float softcap = plan_.softcap, inverse = 1 / softcap;
    for (int i = 0; i < count; ++i) store(scores + i * step, tanh(load(scores + i * step) * inverse) * softcap);
  }

  // Hides a row's scores for the keys of `span` that lie outside `band`.
  static void hide_outside(Span band, Span span, float* scores, int step) {
    for (int64_t key = span.begin; key < smaller(band.begin, span.end); ++key)
      scores[(key - span.begin) * step] = kHidden;
    for (int64_t key = larger(band.end, span.begin); key < span.end; ++key) scores[(key - span.begin) * step] = kHidden;
  }

  void step_panel(int row, int rows, Matrix keys, Tile& tile) {
    const Span seen = tile.seen;
    const int count = seen.size();
    const auto score = rows > kPanel / 2 ? score_panel<kPanelVectors> : score_panel<kPanelVectors / 2>;
    for (int lane = 0; lane < kPanel; lane += kLanes) store(tile.peaks + lane, splat(kNoPeak));
    const int taken = score(queries_ + row * plan_.dim, keys, count, plan_.q.shape[3], tile.scores(), tile.peaks);
    const bool banded = bands_[row].end < seen.end || bands_[row + rows - 1].begin > seen.begin;
    if (taken == count && !banded && !has_bias_ && !plan_.softcap) return;
    for (int lane = 0; lane < rows; lane += kLanes) {
      float* scores = tile.scores() + lane;
      if (plan_.softcap) cap(scores, count, kPanel);
      if (has_bias_) merge_transposed(bias_rows_ + lane, count, scores, [](F32 a, F32 b) { return biased(a, b); });
      for (int r = 0; banded && r < kLanes; ++r) hide_outside(bands_[row + lane + r], seen, scores + r, kPanel);
      store(tile.peaks + lane, peak_of(scores, count, kPanel, splat(kNoPeak)));
    }
  }

  void step_rows(const Task& task, Span block, Tile& tile, const Coming& next) {
    const Span seen = tile.seen;
    const int count = seen.size(), vectors = ceil_div(count, kLanes);
    const bool in_place = copy_.is_needless();
    const Matrix keys =
        in_place ? task.keys.from(seen.begin) : copy_.from(seen.begin, task.keys, block, {0, plan_.k.shape[3]});
    const bool overlaps = in_place && next.covers(count, plan_.dim * plan_.k.strides[3]);
    if (!overlaps) next.fetch();
    with_float_type(in_place ? plan_.k.dtype : kF32, [&](auto element) {
      for_row_groups<kScoredRows>(task.rows, [&](int row, auto size) KC_INLINE {
        const auto score = score_rows<decltype(size)::value, decltype(element)>;
        score(queries_ + row * plan_.dim, keys, count, plan_.dim, tile.scores() + row * kPitch, kPitch,
              overlaps && !row ? next.rows : keys);
      });
    });
    for (int r = 0; r < task.rows; ++r) {
      float* scores = tile.scores() + r * kPitch;
      if (plan_.softcap) cap(scores, vectors, kLanes);
      for (int i = 0; has_bias_ && i < count; i += kLanes)
        store(scores + i, biased(load(scores + i), load(bias_rows_[r] + i)));
      hide_outside(bands_[r], seen, scores, 1);
      store(scores + count, splat(kHidden));
      tile.peaks[r] = max_lanes(peak_of(scores, vectors, kLanes, splat(kNoPeak)));
    }
  }

  const Plan& plan_;
  const bool in_panels_;
  BlockCopy copy_;
  float *queries_, *staging_, *biases_ = nullptr;

  Span bands_[kTaskRows];
  const char* masks_[kTaskRows];
  bool has_bias_ = false;
  const float* bias_rows_[kPanel];
};

// The second pass, on one thread.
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

inline int64_t take_turn(int64_t& taken) { return __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED); }

// For a few long tasks that do not come out even among the threads. The odd ones are split: threads take their first
// passes, then the whole tasks, then their second passes. For many threads, passes are cut by keys and by columns.
void attend_in_passes(const Plan& plan, int threads, double work, Arena& scratch) {
  const int64_t split = plan.tasks % threads, whole = plan.tasks - split;
  const int64_t columns = plan.v.shape[3], slices = ceil_div(columns, kSlice);
  const int64_t wanted = ceil_div(threads, whole ? 2 * split : split);
  const int64_t key_parts = smaller(wanted, plan.blocks), column_parts = smaller(wanted, slices);
  const int64_t first_whole = split * key_parts, first_mixed = first_whole + whole;
  const Tiles shared(plan, plan.rows, split, scratch);
  int64_t taken = 0, *scored = take<int64_t>(scratch, split);
  __builtin_memset(scored, 0, split * sizeof *scored);
  parallel_for(threads, work, [&](int64_t, int64_t, Arena& own) {
    // Whatever can fail comes before the first job, since other threads may wait for that.
    const Tiles tiles(plan, plan.rows, whole != 0, own);
    Scorer scorer(plan, plan.rows, own);
    Mixer mixer(plan, plan.rows, own);
    int64_t job;
    while ((job = take_turn(taken)) < first_whole) {
      const int64_t index = job / key_parts;
      const Task task = Task::at(plan, index);
      const Span blocks = part_of(plan.blocks, job % key_parts, key_parts);
      Coming(plan.k, task.keys, task.block(blocks.begin)).fetch();
      scorer.run(task, blocks, shared.of_task(index));
      __atomic_fetch_add(scored + index, 1, __ATOMIC_RELEASE);
    }
    for (; job < first_mixed; job = take_turn(taken)) {
      const Task task = Task::at(plan, split + job - first_whole);
      Coming(plan.k, task.keys, task.block(0)).fetch();
      scorer.run(task, {0, plan.blocks}, tiles);
      mixer.run(task, {0, columns}, tiles);
    }
    for (; job < first_mixed + split * column_parts; job = take_turn(taken)) {
      const int64_t index = (job - first_mixed) / column_parts;
      const Span these = part_of(slices, (job - first_mixed) % column_parts, column_parts);
      const Span own_columns = {these.begin * kSlice, smaller(these.end * kSlice, columns)};
      const Task task = Task::at(plan, index);
      Coming(plan.v, task.values, task.block(0)).only(plan.v, own_columns).fetch();
      for (int tries = 0; __atomic_load_n(scored + index, __ATOMIC_ACQUIRE) < key_parts;)
        tries < 4096 ? ++tries : sched_yield();
      mixer.run(task, own_columns, shared.of_task(index));
    }
  });
}

void attend_in_tasks(const Plan& plan, int threads, double work) {
  // Panels' tasks differ in length, so threads take a few at a time as they go. The others read adjacent keys.
  const bool in_turn = plan.rows >= kPanel;
  const int64_t bite = larger(1, plan.tasks / (16 * threads));
  int64_t taken = 0;
  parallel_for(plan.tasks, work, [&](int64_t begin, int64_t end, Arena& own) {
    const Tiles tiles(plan, plan.rows, 1, own);
    Scorer scorer(plan, plan.rows, own);
    Mixer mixer(plan, plan.rows, own);
    do {
      if (in_turn) end = smaller(plan.tasks, (begin = take_turn(taken) * bite) + bite);
      for (; begin < end; ++begin) {
        const Task task = Task::at(plan, begin), next = Task::at(plan, smaller(begin + 1, end - 1));
        scorer.run(task, {0, plan.blocks}, tiles);
        mixer.run(task, {0, plan.v.shape[3]}, tiles, begin + 1 < end ? &next : nullptr);
      }
    } while (in_turn && end < plan.tasks);
  });
}

}  // namespace tiles
}  // namespace

void KC_TARGET::attend(const Attention& attention, Arena& scratch) {
  using namespace tiles;
  const int64_t* shape = attention.out.shape;
  if (!shape[0] || !shape[1] || !shape[2] || !shape[3]) return;
  const Plan plan(attention);
  // Reading a key head costs about as much as scoring it for two rows.
  const double work = shape[0] * plan.k.shape[1] * (plan.rows + 2.) * (plan.widest() + 8) * (plan.dim + plan.width) / 4;
  const int threads = threads_for(work);
  const bool is_long = plan.blocks > (plan.rows < kPanel ? 1 : 8) && plan.row_blocks == 1;
  if (is_long && plan.tasks % threads && plan.tasks < 4 * threads)
    attend_in_passes(plan, threads, work, scratch);
  else
    attend_in_tasks(plan, threads, work);
}

}  // namespace kc
