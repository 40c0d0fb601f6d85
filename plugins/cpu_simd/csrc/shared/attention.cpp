// Attention by online softmax over blocks of keys.
//
// The query heads that share a key head are rows of one problem, so a key is read once for all of them. Many rows are
// scored a panel at a time against float32 copies of the keys; a few are scored by dot products with the keys in place.
#include "kernels/attention.h"

#include "kernels/attention_tiles.h"

namespace kc {
namespace {

namespace tiles {

constexpr int kBlock = 64;               // keys
constexpr int kPitch = kBlock + kLanes;  // of a row of scores or biases, with room for a last vector
constexpr int kTaskRows = 128;           // enough to repay the copy of a block, and few enough to stay in cache
constexpr int64_t kWantedTasks = 32;     // not the number of threads, so that results do not depend on it
constexpr float kNoPeak = -__FLT_MAX__;  // finite, so that a hidden score minus it is not NaN

inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Span within(Span other) const { return {larger(begin, other.begin), smaller(end, other.end)}; }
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

// How the work is cut into tasks: by key head, by rows and, where that makes too few, by parts of the keys.
struct Plan : Attention {
  explicit Plan(const Attention& given) : Attention(given) {
    const int64_t heads = q.shape[0] * k.shape[1];
    while (task_rows > 2 * kPanel && heads * ceil_div(rows, task_rows) < kWantedTasks / 2) task_rows /= 2;
    row_blocks = ceil_div(rows, task_rows);
    const int64_t others = heads * row_blocks, shortest = rows < kPanel ? 2 * kBlock : 8 * kBlock;
    part_keys = larger(shortest, ceil_div(reach.size(), kBlock * ceil_div(kWantedTasks, others)) * kBlock);
    parts = larger(1, ceil_div(reach.size(), part_keys));
    tasks = others * parts;
  }

  // The keys that causality and the window leave to a query.
  Span band(int64_t query) const {
    const int64_t after = keys - queries + query + 1;
    return {window && window < after ? after - window : 0, causal ? after : keys};
  }

  const int64_t queries = q.shape[2], keys = k.shape[2], group = q.shape[1] / k.shape[1];
  const int64_t dim = whole_vectors(q.shape[3]), width = whole_vectors(v.shape[3]);
  const int64_t rows = queries * group;  // of a key head; row r is query r / group
  const Span reach = {band(0).begin, keys};
  int64_t task_rows = kTaskRows, row_blocks, part_keys, parts, tasks;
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

// One thread's memory, and the state of the rows that it is working on.
class Worker {
 public:
  Worker(const Plan& plan, int64_t rows, Arena& scratch) : plan_(plan), scratch_(scratch), in_panels_(rows >= kPanel) {
    const int64_t held = in_panels_ ? ceil_div(smaller(rows, plan.task_rows), kPanel) * kPanel : rows;
    queries_ = take<float>(scratch, held * plan.dim);
    totals_ = take<float>(scratch, held * plan.width);
    scores_ = take<float>(scratch, smaller(held, kPanel) * (kPitch + 8));
    if (plan.mask.data) biases_ = take<float>(scratch, smaller(held, kPanel) * kPitch);
    if (in_panels_) staging_ = take<float>(scratch, kLanes * plan.dim);
  }

  // A part's result for a row is `width` totals, then their peak and their weights' sum in a vector of their own.
  static int64_t partial_size(const Plan& plan) { return plan.width + kLanes; }

  void run(int64_t task, float* partials) {
    const int64_t part = task % plan_.parts, block = task / plan_.parts % plan_.row_blocks;
    // The last rows see the most keys, and a long task is better begun early.
    const int64_t first = (plan_.row_blocks - 1 - block) * plan_.task_rows;
    const int64_t begin = plan_.reach.begin + part * plan_.part_keys;
    const int64_t head = task / plan_.parts / plan_.row_blocks;
    Row row(plan_, head, first);
    accumulate(row, smaller(plan_.task_rows, plan_.rows - first), {begin, begin + plan_.part_keys});
    for (int r = 0; r < rows_; ++r, row.advance()) {
      float* totals = totals_ + r * plan_.width;
      if (plan_.parts == 1) {
        finish(row, totals, sums_[r]);
        continue;
      }
      float* partial = partials + ((head * plan_.rows + first + r) * plan_.parts + part) * partial_size(plan_);
      __builtin_memcpy(partial, totals, plan_.width * sizeof(float));
      partial[plan_.width] = peaks_[r];
      partial[plan_.width + 1] = sums_[r];
    }
  }

  // `row` counts through all key heads.
  void merge(int64_t row, const float* partials) {
    const int64_t size = partial_size(plan_), width = plan_.width;
    const float *first = partials + row * plan_.parts * size, *last = first + plan_.parts * size;
    float peak = kNoPeak, sum = 0;
    for (const float* part = first; part < last; part += size) peak = part[width] > peak ? part[width] : peak;
    __builtin_memset(totals_, 0, width * sizeof(float));
    for (const float* part = first; part < last; part += size) {
      const F32 weight = weight_of(splat(part[width] - peak));
      sum += weight[0] * part[width + 1];
      for (int64_t i = 0; i < width; i += kLanes)
        store(totals_ + i, mul_add(load(part + i), weight, load(totals_ + i)));
    }
    finish(Row(plan_, row / plan_.rows, row % plan_.rows), totals_, sum);
  }

 private:
  void finish(const Row& row, const float* totals, float sum) {
    F32 probe = {};
    for (int64_t i = 0; i < plan_.width; i += kLanes) probe += load(totals + i) * 0.f;
    if (sum_lanes(probe) != 0 && sum == sum) {
      // A weight of zero times a hidden value that is not finite is NaN. The row is done again without such values.
      if (!careful_) careful_ = new (Place{take<Worker>(scratch_, 1)}) Worker(plan_, 1, scratch_);
      careful_->clears_hidden_ = true;
      careful_->accumulate(row, 1, plan_.reach);
      totals = careful_->totals_;
      sum = careful_->sums_[0];
    }
    const F32 factor = splat(sum == 0 ? 0.f : 1 / sum);
    with_float_type(plan_.out.dtype, [&](auto element) {
      auto* out = reinterpret_cast<decltype(element)*>(row.in(plan_.out));
      for_each_vector(plan_.v.shape[3],
                      [=](int64_t i, auto lanes) KC_INLINE { store(out + i, load(totals + i) * factor, lanes); });
    });
  }

  __attribute__((noinline)) void accumulate(const Row& first, int rows, Span part) {
    begin_rows(first, rows);
    const Span keys = part.within({bands_[0].begin, bands_[rows - 1].end});
    for (int64_t key = keys.begin; key < keys.end; key += kBlock) {
      block_ = keys.within({key, key + kBlock});
      copied_ = false;
      for (int row = 0; row < rows; row += kPanel) {
        const int count = smaller(kPanel, rows - row);
        Span seen = block_.within({bands_[row].begin, bands_[row + count - 1].end});
        if (seen.size() > 0 && biases_) seen = read_mask(row, count, seen);
        if (seen.size() <= 0) continue;
        if (in_panels_)
          step_panel(row, count, seen);
        else
          step_rows(seen);
      }
    }
  }

  void begin_rows(Row row, int rows) {
    const int64_t dim = plan_.dim;
    const int lanes = in_panels_ ? ceil_div(rows, kPanel / 2) * (kPanel / 2) : rows;
    rows_ = rows;
    keys_ = {address(plan_.k, row.sample, row.head, 0), plan_.k.strides[2]};
    values_ = {address(plan_.v, row.sample, row.head, 0), plan_.v.strides[2]};
    __builtin_memset(totals_, 0, rows * plan_.width * sizeof(float));
    const float* staged[kLanes];
    // Lanes beyond the last row repeat it.
    for (int r = 0; r < lanes; ++r) {
      if (r && r < rows) row.advance();
      peaks_[r] = kNoPeak;
      sums_[r] = 0;
      bands_[r] = plan_.band(row.query);
      if (biases_) masks_[r] = row.in(plan_.mask);
      float* query = in_panels_ ? staging_ + r % kLanes * dim : queries_ + r * dim;
      copy_rows(plan_.q, row.in(plan_.q), 1, plan_.q.shape[3], query, 0, plan_.scale);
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

  // The block's keys and values as float32, from the start of `seen`.
  void copy_block(Span seen, Matrix& keys, Matrix& values) {
    // An odd number of cache lines spreads the rows over the cache's sets.
    const int64_t key_pitch = (ceil_div(plan_.dim, 16) | 1) * 16, value_pitch = (ceil_div(plan_.width, 16) | 1) * 16;
    if (!key_copy_) {
      key_copy_ = take<float>(scratch_, (kBlock + 8) * key_pitch);
      value_copy_ = take<float>(scratch_, kBlock * value_pitch);
      __builtin_memset(key_copy_, 0, (kBlock + 8) * key_pitch * sizeof(float));
    }
    if (!copied_) {
      copy_rows(plan_.k, keys_.from(block_.begin).data, block_.size(), plan_.k.shape[3], key_copy_, key_pitch);
      copy_rows(plan_.v, values_.from(block_.begin).data, block_.size(), plan_.v.shape[3], value_copy_, value_pitch);
      copied_ = true;
    }
    keys = Matrix{reinterpret_cast<char*>(key_copy_), key_pitch * 4}.from(seen.begin - block_.begin);
    values = Matrix{reinterpret_cast<char*>(value_copy_), value_pitch * 4}.from(seen.begin - block_.begin);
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

  void step_panel(int row, int rows, Span seen) {
    const int count = seen.size();
    Matrix keys, values;
    copy_block(seen, keys, values);
    const auto score = rows > kPanel / 2 ? score_panel<kPanelVectors> : score_panel<kPanelVectors / 2>;
    score(queries_ + row * plan_.dim, keys, count, plan_.q.shape[3], scores_);
    const bool banded = bands_[row].end < seen.end || bands_[row + rows - 1].begin > seen.begin;
    float decay[kPanel];
    for (int lane = 0; lane < rows; lane += kLanes) {
      float* scores = scores_ + lane;
      if (plan_.softcap) cap(scores, count, kPanel);
      if (has_bias_) merge_transposed(bias_rows_ + lane, count, scores, [](F32 a, F32 b) { return biased(a, b); });
      for (int r = 0; banded && r < kLanes; ++r) hide_outside(bands_[row + lane + r], seen, scores + r, kPanel);
      const F32 before = load(peaks_ + row + lane), peak = peak_of(scores, count, kPanel, before);
      const F32 kept = weight_of(before - peak);
      store(decay + lane, kept);
      store(peaks_ + row + lane, peak);
      store(sums_ + row + lane, mul_add(load(sums_ + row + lane), kept, weigh(scores, count, kPanel, peak)));
    }
    mix<float, false>({scores_, 1, kPanel, count, decay, totals_ + row * plan_.width, plan_.width}, rows, values);
  }

  static bool is_readable_in_place(const View& view) {
    const int itemsize = view.dtype == kF32 ? 4 : 2;
    return view.strides[3] == itemsize && view.shape[3] % kLanes == 0;
  }

  // Memory is kept busy throughout: values are fetched while keys are scored, and the next keys while values are mixed.
  void step_rows(Span seen) {
    const int count = seen.size(), vectors = ceil_div(count, kLanes);
    const bool in_place = is_readable_in_place(plan_.k) && is_readable_in_place(plan_.v) && !clears_hidden_;
    Matrix keys = keys_.from(seen.begin), values = values_.from(seen.begin);
    if (!in_place) copy_block(seen, keys, values);
    const int value_bytes = in_place ? plan_.width * plan_.v.strides[3] : 0;
    const int share = (value_bytes + row_groups(rows_) - 1) / row_groups(rows_);
    Lookahead coming_values(values, value_bytes, count);
    with_float_type(in_place ? plan_.k.dtype : kF32, [&](auto element) {
      for_row_groups(rows_, [&](int row, auto size) KC_INLINE {
        const auto score = score_rows<decltype(size)::value, decltype(element)>;
        score(queries_ + row * plan_.dim, keys, count, plan_.dim, scores_ + row * kPitch, kPitch,
              coming_values.share(share), share);
      });
    });
    float decay[kPanel];
    for (int r = 0; r < rows_; ++r) {
      float* scores = scores_ + r * kPitch;
      if (plan_.softcap) cap(scores, vectors, kLanes);
      for (int i = 0; has_bias_ && i < count; i += kLanes)
        store(scores + i, biased(load(scores + i), load(bias_rows_[r] + i)));
      hide_outside(bands_[r], seen, scores, 1);
      store(scores + count, splat(kHidden));
      for (int i = 0; clears_hidden_ && i < count; ++i)
        if (scores[i] == kHidden)
          __builtin_memset(const_cast<char*>(values.from(i).data), 0, plan_.width * sizeof(float));
      const float peak = max_lanes(peak_of(scores, vectors, kLanes, splat(peaks_[r])));
      decay[r] = peak == peaks_[r] ? 1 : weight_of(splat(peaks_[r] - peak))[0];
      peaks_[r] = peak;
      sums_[r] = sums_[r] * decay[r] + sum_lanes(weigh(scores, vectors, kLanes, splat(peak)));
    }
    const Mixture mixture = {scores_, kPitch, 1, count, decay, totals_, plan_.width};
    // A prefetch from a page that was never touched is slow, so the last block fetches its own values again.
    const bool more = in_place && seen.end + count <= plan_.keys && plan_.width <= plan_.dim;
    const Lookahead coming_keys(more ? keys_.from(seen.end) : values, plan_.dim * plan_.k.strides[3], count);
    with_float_type(in_place ? plan_.v.dtype : kF32,
                    [&](auto element) { mix<decltype(element), true>(mixture, rows_, values, coming_keys); });
  }

  // The standard library's placement new is an inline function, which kernels may not use.
  struct Place {
    void* memory;
  };
  static void* operator new(size_t, Place place) { return place.memory; }

  const Plan& plan_;
  Arena& scratch_;
  const bool in_panels_;
  float *queries_, *totals_, *scores_;
  float *biases_ = nullptr, *staging_ = nullptr, *key_copy_ = nullptr, *value_copy_ = nullptr;
  Worker* careful_ = nullptr;
  bool clears_hidden_ = false;

  int rows_;
  Matrix keys_, values_;
  float peaks_[kTaskRows], sums_[kTaskRows];
  Span bands_[kTaskRows];
  const char* masks_[kTaskRows];

  Span block_;
  bool copied_, has_bias_ = false;
  const float* bias_rows_[kPanel];
};

}  // namespace tiles
}  // namespace

void KC_TARGET::attend(const Attention& attention, Arena& scratch) {
  using namespace tiles;
  const int64_t* shape = attention.out.shape;
  if (!shape[0] || !shape[1] || !shape[2] || !shape[3]) return;
  const Plan plan(attention);
  const int64_t rows = shape[0] * shape[1] * shape[2], size = plan.parts * Worker::partial_size(plan);
  float* partials = plan.parts > 1 ? take<float>(scratch, rows * size) : nullptr;
  // Reading a key head costs about as much as scoring it for two rows.
  const double work = (rows + 2. * shape[0] * plan.k.shape[1]) * (plan.reach.size() + 8) * (plan.dim + plan.width) / 4;
  int64_t taken = 0;
  parallel_for(plan.tasks, work, [&](int64_t begin, int64_t end, Arena& own) {
    Worker worker(plan, plan.rows, own);
    // Panels' tasks differ in length, so threads take them as they go. The others stream through adjacent keys.
    const auto next = [&] { return plan.rows >= kPanel ? __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED) : begin++; };
    if (plan.rows >= kPanel) end = plan.tasks;
    for (int64_t task = next(); task < end; task = next()) worker.run(task, partials);
  });
  if (!partials) return;
  parallel_for(rows, rows * size, [&](int64_t begin, int64_t end, Arena& own) {
    Worker worker(plan, 1, own);
    for (int64_t row = begin; row < end; ++row) worker.merge(row, partials);
  });
}

}  // namespace kc
