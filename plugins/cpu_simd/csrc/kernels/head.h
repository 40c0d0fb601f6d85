// What linear_cross_entropy and its gradient's passes share. The logits exist only as one tile of rows and classes at a
// time, and rows that are ignored are never read.
#pragma once

#include "kernels/exponentials.h"
#include "kernels/matmul/blocked.h"
#include "kernels/targets.h"

namespace kc {
namespace {
namespace matmul {

// The weight is read once for every so many rows, and a tile stays in the last cache.
constexpr int64_t kTileRows = 1024, kTileClasses = 1536;

// What the weight's gradient needs of a row: a class's probability is exp(logit - peak) * share, and `rest` is that of
// all classes but the target.
struct Summary {
  float peak, share, rest;
};

struct Head {
  View x;
  Weight weight;
  const float* bias;
  const int64_t* targets;
  float cap = 0;
  int64_t* kept;  // the rows that are not ignored
  RowList rows;   // of x, for each of those
  int64_t height;
  RowList tile;

  explicit Head(Call& call) : x(call.tensor("x", kFloats)), weight(read_weight(call, "weight")) {
    const View target = call.tensor("target", kIntegers);
    call.require_rank(x, 2, 2);
    require_weight_shape(call, weight, weight.outputs, width(x));
    call.require_shape(target, 1, x.shape);
    if (!call.is_none("softcap")) {
      const double given = call.number("softcap");
      if (!(given > 0 && given < __builtin_inf())) call.fail("softcap must be a finite positive number, or None");
      cap = static_cast<float>(min_of(max_of(given, 1e-30), 1e30));  // it and its inverse are normal floats
    }
    targets = read_targets(call, target, weight.outputs, call.integer("ignore_index"));
    bias = kc::read_floats(call, "bias", weight.outputs);
    kept = take<int64_t>(call.scratch, target.numel);
    int64_t count = 0;
    for (int64_t row = 0; row < target.numel; ++row)
      if (targets[row] != kIgnored) kept[count++] = row;
    rows = chosen_rows(call.scratch, list_rows(call.scratch, x), [&](int64_t row) { return targets[row] != kIgnored; });
    height = count ? ceil_div(count, ceil_div(count, kTileRows)) : 1;
    tile = scratch_rows(call.scratch, height, smaller(kTileClasses, weight.outputs));
  }

  Range rows_from(int64_t first) const { return {first, smaller(first + height, rows.count)}; }
  Range classes_from(int64_t first) const { return {first, smaller(first + kTileClasses, weight.outputs)}; }

  // Fills the tile, and calls body(index among the kept rows, float* logits) for each of its rows, from every thread.
  template <class Body>
  RowList for_each_row_of_logits(Range these, Range classes, const Body& body) const {
    RowList logits = tile.part(0, these.size());
    logits.width = classes.size();
    KC_FLOAT_TARGET::times_transposed_weight(rows.part(these.begin, these.size()), some_outputs(weight, classes),
                                             {logits, bias ? bias + classes.begin : nullptr});
    parallel_for(logits.count, kExpWork * logits.count * logits.width, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t r = begin; r < end; ++r) {
        float* row = reinterpret_cast<float*>(logits.at[r]);
        for (int64_t i = 0; cap && i < logits.width; i += kLanes)
          store(row + i, cap * tanh(load(row + i) * (1 / cap)));
        body(these.begin + r, row);
      }
    });
    return logits;
  }

  // The derivative of the soft cap, given its result.
  F32 slope(F32 logits) const {
    const F32 ratio = logits / cap;
    return max_of(F32{}, 1.f - ratio * ratio);
  }
  float slope(float logit) const { return cap ? slope(splat(logit))[0] : 1; }

  // Replaces each logit by exp(logit - peak) times its slope and `factor`, and returns the sum of the exponentials.
  KC_INTERLEAVED double exponentiate(float* logits, int64_t count, float peak, float factor) const {
    return sum_over(count, [=, capped = cap != 0](int64_t i, auto lanes) KC_INLINE {
      const F32 logit = load(logits + i, lanes), power = filled(quick_exp(logit - peak), lanes, 0);
      const F32 normal = power < 1e-24f ? F32{} : power;  // subnormal products are slow
      store(logits + i, (capped ? normal * slope(logit) : normal) * factor);
      return power;
    });
  }
};

// A row's softmax, over the classes so far. The target's term is kept apart, so that a confident row's gradient is not
// the difference of two nearly equal sums.
struct Running {
  float peak = kLowestPeak, chosen = 0;
  double rest = 0;
};

inline void scale_row(float* row, int64_t count, float factor) {
  for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE { store(row + i, load(row + i, lanes) * factor); });
}

// Makes the loss. With `summarizes` the next output is each row's Summary, and with `for_x` the last one is the
// gradient of each row's own loss: the rows of the weight mixed by the softmax, as attention mixes its values.
inline void head_loss(Call& call, bool summarizes, bool for_x) {
  const Head head(call);
  const int reduction = call.choice("reduction", {"mean", "sum", "none"});
  const int64_t inputs = head.weight.inputs, shape[] = {head.x.shape[0], 3};
  const View loss = call.output(kF32, reduction == kNone, shape);
  const View summaries = summarizes ? call.output(kF32, 2, shape) : View{};
  const RowList slopes = for_x ? output_rows(call, head.x, inputs) : RowList{};
  for (int64_t row = 0; row < shape[0]; ++row) {
    if (head.targets[row] != kIgnored) continue;
    if (reduction == kNone) write_as(loss.data + row * sizeof(float), 0.f);
    if (summarizes) write_as(summaries.data + row * sizeof(Summary), Summary{});
    if (for_x && inputs) __builtin_memset(slopes.at[row], 0, inputs * slopes.itemsize);
  }

  Running* states = take<Running>(call.scratch, head.rows.count);
  double* losses = take<double>(call.scratch, head.rows.count);
  const RowList mixes = scratch_rows(call.scratch, for_x ? head.height : 0, inputs);
  for (Range these = head.rows_from(0); these.size(); these = head.rows_from(these.end)) {
    const auto mix = [&](int64_t i) { return reinterpret_cast<float*>(mixes.at[i - these.begin]); };
    for (Range classes = head.classes_from(0); classes.size(); classes = head.classes_from(classes.end)) {
      const RowList powers = head.for_each_row_of_logits(these, classes, [&](int64_t i, float* logits) {
        Running& state = classes.begin ? states[i] : states[i] = Running{};
        if (const float peak = peak_of(logits, classes.size()); peak > state.peak) {
          const double factor = __builtin_exp(double{state.peak} - peak);
          state.peak = peak, state.rest *= factor;
          if (for_x && classes.begin) scale_row(mix(i), inputs, factor < 1e-24 ? 0 : factor);
        }
        if (const int64_t at = head.targets[head.kept[i]] - classes.begin; at >= 0 && at < classes.size())
          state.chosen = logits[at], logits[at] = -__builtin_inff();
        state.rest += head.exponentiate(logits, classes.size(), state.peak, 1);
      });
      if (for_x)
        KC_FLOAT_TARGET::times_weight(powers, some_outputs(head.weight, classes),
                                      {mixes.part(0, these.size()), nullptr, classes.begin ? &mixes : nullptr});
    }
    parallel_for(these.size(), 8.0 * for_x * these.size() * inputs, [&](int64_t begin, int64_t end, Arena& scratch) {
      float* own = take<float>(scratch, for_x ? round_up(inputs, kPanel) : 0);
      for (int64_t i = these.begin + begin; i < these.begin + end; ++i) {
        const Running& state = states[i];
        const int64_t row = head.kept[i];
        const double gap = double{state.peak} - state.chosen, total = state.rest + __builtin_exp(-gap);
        const Summary summary = {state.peak, static_cast<float>(1 / total), static_cast<float>(state.rest / total)};
        losses[i] = gap + __builtin_log(total);
        if (reduction == kNone) write_as<float>(loss.data + row * sizeof(float), losses[i]);
        if (summarizes) write_as(summaries.data + row * sizeof(Summary), summary);
        if (!for_x || !inputs) continue;
        KC_FLOAT_TARGET::read_weight_row(head.weight, head.targets[row], own);
        const float pull = summary.rest * head.slope(state.chosen);
        for_each_vector(inputs, [&](int64_t k, auto lanes) KC_INLINE {
          store(own + k, load(mix(i) + k, lanes) * summary.share - load(own + k) * pull);
        });
        write_floats(own, slopes, row, {0, inputs});
      }
    });
  }
  // Added here, in order, so that the result does not depend on the number of threads.
  double sum = 0;
  for (int64_t i = 0; i < head.rows.count; ++i) sum += losses[i];
  if (reduction != kNone)
    write_as<float>(loss.data, reduction == kMean ? sum / static_cast<double>(head.rows.count) : sum);
}

}  // namespace matmul
}  // namespace
}  // namespace kc
