// Attention's backward pass. With P the weights and G the result's gradient:
//
//   dP = G V'    dS = P (dP - sum(P dP))    dQ = scale dS K    dK = scale dS' Q    dV = P' G
//
// A task holds its rows' P and dP for every key and takes the sums from those, so it needs no result of a forward pass.
//
// Where a weight is zero, P and dS are set to zero. The last three products take their other factor with zeros for
// what is not finite, so that a NaN spreads only through P and dS, between a query and the keys that it sees.
#pragma once

#include "kernels/attention/order.h"
#include "kernels/attention/scorer.h"

namespace kc {
namespace {
namespace tiles {

constexpr int kRowsPitch = kTaskRows + 16;  // of a key's P or dS for a task's rows: an odd number of cache lines
constexpr int kKeyGroup = 12;               // keys that take their gradients from the same rows: whole tiles of mix
constexpr int kRowsAhead = 6;               // that are prefetched, since the hardware cannot foresee grouped heads
constexpr float kLeastWeight = 1e-20f;      // times a small gradient, a lesser one would be subnormal, and slow

// Rows of float32 in whole vectors.
struct Floats {
  Floats(int64_t rows, int64_t columns, int64_t pitch, Arena& scratch)
      : width(whole_vectors(columns)), pitch(pitch), data(static_cast<float*>(scratch.take(pitch, rows * 4))) {}
  // Sums are dense. An odd number of cache lines spreads a factor's rows over the cache's sets.
  static Floats sums(int64_t rows, int64_t columns, Arena& scratch) {
    return {rows, columns, whole_vectors(columns), scratch};
  }
  static Floats factor(int64_t rows, int64_t columns, Arena& scratch) {
    return {rows, columns, (ceil_div(columns, 16) | 1) * 16, scratch};
  }

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix from(int64_t row) const { return {reinterpret_cast<char*>((*this)[row]), pitch * 4}; }
  void clear(int64_t rows) const { __builtin_memset(data, 0, rows * pitch * sizeof(float)); }

  // Puts zeros for what is not finite. The result has NaN in some lane if there was any, and is zero otherwise.
  F32 make_finite(int64_t row) const {
    I32 found = {};
    for (float *at = (*this)[row], *end = at + width; at < end; at += kLanes) {
      const I32 finite = abs(load(at)) <= __FLT_MAX__;
      store(at, (F32)((I32)load(at) & finite));
      found |= ~finite;
    }
    return (F32)found;
  }

  const int64_t width, pitch;
  float* const data;
};

// Turns a vector of rows' scores into weights that are not yet normalized, and adds to sum(P) and sum(P dP).
KC_INTERLEAVED void weigh_and_sum(float* scores, const float* weight_grads, int count, F32 peak, I32 live, float* sums,
                                  float* products) {
  F32 sum = {}, product = {};
#pragma GCC unroll 4
  for (int i = 0; i < count * kPanel; i += kPanel) {
    const F32 any = weight_of(load(scores + i) - peak);
    const I32 kept = live & ~(any < kLeastWeight);
    const F32 weight = (F32)((I32)any & kept);
    store(scores + i, weight);
    sum += weight;
    product += (F32)((I32)(weight * load(weight_grads + i)) & kept);
  }
  store(sums, load(sums) + sum);
  store(products, load(products) + product);
}

// On one thread.
class Backward {
 public:
  Backward(const Plan& plan, const AttentionGradients& grads, Order& order, Arena& scratch)
      : plan_(plan),
        grads_(grads),
        order_(order),
        through_scores_(grads.q.data || grads.k.data || grads.mask.data),
        held_(ceil_div(smaller(plan.rows, plan.task_rows), kPanel) * kPanel),
        scorer_(plan, held_, scratch),
        weights_(plan, held_, 1, scratch),
        weight_grads_(through_scores_ ? Tiles(plan, held_, 1, scratch) : weights_),
        capped_(plan, held_, plan.softcap != 0, scratch),
        values_(plan.v, true, scratch),
        keys_(Floats::factor(kBlock, plan.k.shape[3], scratch)),
        queries_(Floats::factor(held_, plan.q.shape[3], scratch)),
        incoming_(Floats::factor(held_, plan.v.shape[3], scratch)),
        incoming_panels_(take<float>(scratch, held_ * plan.width)),
        p_(kBlock, held_, kRowsPitch, scratch),
        ds_(kBlock, held_, kRowsPitch, scratch),
        dq_(Floats::sums(held_, plan.q.shape[3], scratch)),
        earlier_dq_(Floats::sums(held_, plan.q.shape[3], scratch)),
        dk_(Floats::sums(kBlock, plan.k.shape[3], scratch)),
        dv_(Floats::sums(kBlock, plan.v.shape[3], scratch)) {}

  __attribute__((noinline)) void run(int64_t index) {
    const Task whole = Task::at(plan_, index);
    const View* shared[] = {&grads_.k, &grads_.v};
    for (const View* grad : shared)
      if (grad->data && order_.is_first_of_head(index))
        __builtin_memset(address(*grad, whole.first.sample, whole.first.head, 0), 0, plan_.keys * grad->shape[3] * 4);
    Row first = whole.first;
    const Span live = read_rows(whole, first);
    dq_.clear(live.size());
    earlier_dq_.clear(live.size());
    if (live.size()) {
      const Task task(plan_, first, live.size());
      scorer_.run(task, {0, plan_.blocks}, weights_, plan_.softcap ? &capped_ : nullptr);
      sum_rows(task);
      for (int64_t block = 0; block < task.blocks(); ++block) {
        step_block(task, index, block);
        if ((block + 1) % (kRun / kBlock) == 0) end_run(task.rows);
      }
    }
    if (grads_.q.data) write_query_grads(whole, live);
    order_.in_turn(index, plan_.keys, [] {});
  }

 private:
  // Reads the rows from the first to the last whose gradient is not all zero, and moves `first` to those.
  Span read_rows(const Task& task, Row& first) {
    Span live = {};
    Row row = task.first, ahead = row;
    for (int r = 0, fetched = 0; r < task.rows; ++r, row.advance()) {
      for (; fetched < smaller(r + kRowsAhead, task.rows); ++fetched, ahead.advance()) {
        Coming(grads_.out, {ahead.in(grads_.out), 0}, {0, 1}).fetch();
        if (live.size()) Coming(plan_.q, {ahead.in(plan_.q), 0}, {0, 1}).fetch();
      }
      const int at = live.size() ? r - live.begin : 0;
      copy_rows(grads_.out, row.in(grads_.out), 1, plan_.v.shape[3], incoming_[at], 0);
      I32 any = {};
      for (int64_t i = 0; i < incoming_.width; i += kLanes) any |= load(incoming_[at] + i) != 0;
      live_[at] = sum_lanes((F32)any) != 0 ? -1 : 0;
      if (live_[at] && !live.size()) live.begin = r, first = row;
      if (live_[at]) live.end = r + 1;
      faults_[at] = sum_lanes(incoming_.make_finite(at));
      if (!grads_.k.data || !live.size()) continue;
      copy_rows(plan_.q, row.in(plan_.q), 1, plan_.q.shape[3], queries_[at], 0, plan_.scale);
      queries_.make_finite(at);
    }
    for (int r = live.size(); r < held_; ++r) live_[r] = faults_[r] = 0;
    for (int r = 0; through_scores_ && r < ceil_div(live.size(), kPanel / 2) * (kPanel / 2); r += kLanes) {
      const float* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = incoming_[smaller(r + i, live.size() - 1)];
      float* panel = incoming_panels_ + r / kPanel * kPanel * plan_.width + r % kPanel;
      merge_transposed(rows, plan_.width, panel, [](F32, F32 features) { return features; });
    }
    return live;
  }

  // Computes the weights and dP, and leaves 1 / sum(P) in `factors_` and the mean of dP in `means_`.
  void sum_rows(const Task& task) {
    alignas(64) float peaks[kTaskRows], unused[kPanel] = {};
    const int64_t columns = plan_.v.shape[3];
    for (int r = 0; r < whole_vectors(task.rows); ++r) peaks[r] = kNoPeak, factors_[r] = means_[r] = 0;
    for (int row = 0; row < task.rows; row += kPanel) {
      int32_t any_live = 0;
      for (int r = row; r < row + kPanel; ++r) any_live |= live_[r];
      for (int64_t block = 0; block < task.blocks(); ++block) {
        Tile& tile = weights_.at(block, row);
        if (!any_live) tile.seen = {};
        for (int r = row; tile.seen.size() > 0 && r < smaller(row + kPanel, task.rows); r += kLanes)
          store(peaks + r, max_of(load(tile.peaks + r - row), load(peaks + r)));
      }
    }
    for (int64_t block = 0; block < task.blocks(); ++block) {
      const Coming coming(plan_.v, task.values, task.block(block + 1));
      values_.forget();
      for (int row = 0; row < task.rows; row += kPanel) {
        Tile& tile = weights_.at(block, row);
        const int count = tile.seen.size(), rows = smaller(kPanel, task.rows - row);
        if (count <= 0) continue;
        float* weight_grads = weight_grads_.at(block, row).scores();
        if (through_scores_) {
          const Matrix values = values_.for_panels(tile.seen.begin, task.values, task.block(block), {0, columns});
          coming.fetch(row / kPanel, ceil_div(task.rows, kPanel));
          const auto score = rows > kPanel / 2 ? score_panel<kPanelVectors> : score_panel<kPanelVectors / 2>;
          score(incoming_panels_ + row * plan_.width, values, count, columns, weight_grads, unused);
        }
        for (int lane = 0, r = row; lane < rows; lane += kLanes, r += kLanes)
          weigh_and_sum(tile.scores() + lane, weight_grads + lane, count, load(peaks + r), read_as<I32>(live_ + r),
                        factors_ + r, means_ + r);
      }
    }
    for (int r = 0; r < task.rows; r += kLanes) {
      const F32 sum = load(factors_ + r) == 0 ? splat(1) : load(factors_ + r);
      store(means_ + r, load(means_ + r) / sum);
      store(factors_ + r, 1 / sum + load(faults_ + r));
    }
  }

  void step_block(const Task& task, int64_t index, int64_t block) {
    Span keys = {plan_.keys, 0};
    for (int row = 0; row < task.rows; row += kPanel)
      if (const Span seen = weights_.at(block, row).seen; seen.size() > 0)
        keys = {smaller(keys.begin, seen.begin), larger(keys.end, seen.end)};
    if (keys.size() <= 0) return;
    if (grads_.q.data) {
      copy_rows(plan_.k, task.keys.from(keys.begin).data, keys.size(), plan_.k.shape[3], keys_.data, keys_.pitch);
      for (int key = 0; key < keys.size(); ++key) keys_.make_finite(key);
    }
    const Coming coming(plan_.k, task.keys, task.block(block + 1));
    for (int row = 0; row < task.rows; row += kPanel) {
      const Span own = weights_.at(block, row).seen;
      const Span seen = own.size() > 0 ? Span{own.begin - keys.begin, own.end - keys.begin} : Span{};
      const int rows = smaller(kPanel, task.rows - row), count = seen.size();
      seen_[row / kPanel] = seen;
      for (int lane = 0; lane < rows; lane += kLanes) differentiate(block, row, lane, seen, keys.size());
      if (!grads_.q.data || !count) continue;
      coming.fetch(row / kPanel, ceil_div(task.rows, kPanel));
      mix<float, false>({ds_[seen.begin] + row, 1, kRowsPitch, count, dq_[row], dq_.width, nullptr}, rows,
                        keys_.from(seen.begin));
    }
    if (grads_.k.data) mix_rows(ds_, queries_, task.rows, keys.size(), dk_);
    if (grads_.v.data) mix_rows(p_, incoming_, task.rows, keys.size(), dv_);
    order_.in_turn(index, keys.end, [&] {
      if (grads_.k.data) add_to_keys(dk_, task, keys, grads_.k);
      if (grads_.v.data) add_to_keys(dv_, task, keys, grads_.v);
      if (grads_.mask.data) add_to_mask(task, block);
    });
  }

  // Writes a vector of rows' P and dS for `keys` keys, of which they see some. The biases' gradients replace dP.
  void differentiate(int64_t block, int row, int lane, Span seen, int keys) {
    const int r = row + lane, count = seen.size();
    const Span others[] = {{0, seen.begin}, {seen.end, keys}};
    for (const Span unseen : others)
      for (int64_t key = unseen.begin; key < unseen.end; ++key) store(p_[key] + r, F32{}), store(ds_[key] + r, F32{});
    const float* weights = weights_.at(block, row).scores() + lane;
    float* weight_grads = weight_grads_.at(block, row).scores() + lane;
    float *p = p_[seen.begin] + r, *ds = ds_[seen.begin] + r;
    const F32 factor = load(factors_ + r), mean = load(means_ + r);
    for (int i = 0; i < count; ++i) {
      const F32 weight = load(weights + i * kPanel), share = weight * factor;
      store(p + i * kRowsPitch, (F32)((I32)share & (weight != 0)));
      store(ds + i * kRowsPitch, (F32)((I32)(share * (load(weight_grads + i * kPanel) - mean)) & (weight != 0)));
    }
    for (int i = 0; grads_.mask.data && i < count; ++i) store(weight_grads + i * kPanel, load(ds + i * kRowsPitch));
    if (!plan_.softcap) return;
    const float softcap = plan_.softcap, inverse = 1 / softcap, *capped = capped_.at(block, row).scores() + lane;
    for (int i = 0; i < count; ++i) {
      const F32 score = load(capped + i * kPanel), grad = load(ds + i * kRowsPitch);
      const F32 slope = ((softcap - score) * inverse) * ((softcap + score) * inverse);
      store(ds + i * kRowsPitch, grad == 0 ? grad : grad * slope);
    }
  }

  // The rows from the first panel to the last that sees any of these keys.
  Span rows_seeing(Span keys, int rows) const {
    int begin = 0, end = ceil_div(rows, kPanel);
    while (begin < end && seen_[begin].within(keys).size() <= 0) ++begin;
    while (begin < end && seen_[end - 1].within(keys).size() <= 0) --end;
    return {begin * kPanel, smaller(end * kPanel, rows)};
  }

  // sums[key] is the sum over the rows of weights[key][row] * factor[row].
  void mix_rows(const Floats& weights, const Floats& factor, int rows, int keys, const Floats& sums) const {
    sums.clear(keys);
    for (int key = 0, end; key < keys; key = end) {
      const Span these = rows_seeing({key, key + kKeyGroup}, rows);
      for (end = key + kKeyGroup; end < keys; end += kKeyGroup) {
        const Span next = rows_seeing({end, end + kKeyGroup}, rows);
        if (next.begin != these.begin || next.end != these.end) break;
      }
      if (these.size() <= 0) continue;
      const int count = these.size();
      mix<float, false>({weights[key] + these.begin, kRowsPitch, 1, count, sums[key], sums.width, nullptr},
                        smaller(end, keys) - key, factor.from(these.begin));
    }
  }

  static void add_to_keys(const Floats& sums, const Task& task, Span keys, const View& grad) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      float* total = reinterpret_cast<float*>(address(grad, task.first.sample, task.first.head, key));
      const float* own = sums[key - keys.begin];
      for_each_vector(grad.shape[3], [=](int64_t i, auto lanes) KC_INLINE {
        store(total + i, load(total + i, lanes) + load(own + i), lanes);
      });
    }
  }

  void add_to_mask(const Task& task, int64_t block) const {
    Row row = task.first;
    for (int r = 0; r < task.rows; ++r, row.advance()) {
      const Span seen = weights_.at(block, r).seen;
      const float* own = weight_grads_.at(block, r).scores() + r % kPanel;
      float* total = reinterpret_cast<float*>(row.in(grads_.mask));
      for (int64_t key = seen.begin; key < seen.end; ++key) total[key] += own[(key - seen.begin) * kPanel];
    }
  }

  void end_run(int rows) {
    for (int64_t i = 0; i < rows * dq_.width; i += kLanes)
      store(earlier_dq_.data + i, load(earlier_dq_.data + i) + load(dq_.data + i));
    dq_.clear(rows);
  }

  void write_query_grads(const Task& task, Span live) const {
    with_float_type(grads_.q.dtype, [&](auto element) {
      Row row = task.first;
      for (int r = 0; r < task.rows; ++r, row.advance()) {
        auto* out = reinterpret_cast<decltype(element)*>(row.in(grads_.q));
        if (r < live.begin || r >= live.end) {
          __builtin_memset(out, 0, plan_.q.shape[3] * sizeof element);
          continue;
        }
        const float *own = dq_[r - live.begin], *earlier = earlier_dq_[r - live.begin], scale = plan_.scale;
        for_each_vector(plan_.q.shape[3], [=](int64_t i, auto lanes) KC_INLINE {
          store(out + i, (load(earlier + i) + load(own + i)) * scale, lanes);
        });
      }
    });
  }

  const Plan& plan_;
  const AttentionGradients& grads_;
  Order& order_;
  const bool through_scores_;  // the values' gradient alone needs no dP
  const int held_;             // rows, in whole panels
  Scorer scorer_;
  const Tiles weights_, weight_grads_, capped_;
  BlockCopy values_;
  const Floats keys_, queries_, incoming_;
  float* const incoming_panels_;
  const Floats p_, ds_;           // of a block: [key][row]
  const Floats dq_, earlier_dq_;  // of the present run of keys, and of those before it
  const Floats dk_, dv_;          // of a block

  Span seen_[kTaskRows / kPanel];  // by each panel, among the keys of p_ and ds_
  int32_t live_[kTaskRows];        // all ones for a row whose gradient is not all zero
  float faults_[kTaskRows];        // NaN for a row whose gradient is not finite, or else zero
  float factors_[kTaskRows], means_[kTaskRows];
};

}  // namespace tiles
}  // namespace
}  // namespace kc
