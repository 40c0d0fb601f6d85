// Attention's first pass: the scores of a task's rows, and each row's peak.
#pragma once

#include "kernels/attention/plan.h"

namespace kc {
namespace {
namespace tiles {

// On one thread.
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

  // Panels' scores also go to `capped`, if it is given, as they are after the soft cap and before the mask.
  __attribute__((noinline)) void run(const Task& task, Span blocks, const Tiles& tiles,
                                     const Tiles* capped = nullptr) {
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
        step_panel(row, count, keys, tile, capped ? capped->at(index, row).scores() : nullptr);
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

  void step_panel(int row, int rows, Matrix keys, Tile& tile, float* capped) {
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
      for (int i = 0; capped && i < count; ++i) store(capped + lane + i * kPanel, load(scores + i * kPanel));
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

}  // namespace tiles
}  // namespace
}  // namespace kc
