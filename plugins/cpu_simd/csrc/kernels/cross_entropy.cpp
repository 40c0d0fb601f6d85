#include "kernels/exponentials.h"
#include "kernels/targets.h"

namespace kc {
namespace {

template <class In>
void row_losses(const View& logits, const int64_t* targets, double* losses) {
  const int64_t rows = logits.shape[0], classes = logits.shape[1], segments = ceil_div(classes, kSegment);
  const Sharing sharing(rows, classes);
  parallel_for(rows, sharing.rows_work, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> reader(logits, begin, scratch);
    Mass* parts = take<Mass>(scratch, segments);
    const auto mass_of = [&](const In* x) {
      if (segments == 1) return exponentiate<false>(x, classes, reader.upcoming(), nullptr);
      sharing.for_each_segment(classes, [&](int64_t i, int64_t first, int64_t count) {
        parts[i] = exponentiate<false>(x + first, count, after_segment(x, first, classes, reader.upcoming()), nullptr);
      });
      return combined(parts, segments);
    };
    for (int64_t row = begin; row < end; ++row) {
      const In* x = reader.next();
      if (targets[row] == kIgnored) continue;
      const Mass mass = mass_of(x);
      const double chosen = read_number(reinterpret_cast<const char*>(x + targets[row]), dtype_of(In{}));
      losses[row] = (mass.peak - chosen) + __builtin_log(mass.sum);
    }
  });
}

void cross_entropy(Call& call) {
  const View logits = call.tensor("logits", kFloats), target = call.tensor("target", kIntegers);
  const int64_t ignore_index = call.integer("ignore_index");
  const int reduction = call.choice("reduction", {"mean", "sum", "none"});
  call.require_rank(logits, 2, 2);
  const int64_t rows = logits.shape[0];
  call.require_shape(target, 1, &rows);
  const int64_t* targets = read_targets(call, target, logits.shape[1], ignore_index);
  float* out = reinterpret_cast<float*>(call.output(kF32, reduction == kNone, &rows).data);
  double* losses = take<double>(call.scratch, rows);
  if (logits.numel)
    with_float_type(logits.dtype, [&](auto element) {
      with_row_type<decltype(element)>([&](auto in) { row_losses<decltype(in)>(logits, targets, losses); }, logits);
    });
  // Added here, in order, so that the result does not depend on the number of threads.
  double sum = 0, counted = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const double loss = targets[row] == kIgnored ? 0 : losses[row];
    if (reduction == kNone) out[row] = loss;
    sum += loss;
    counted += targets[row] != kIgnored;
  }
  if (reduction != kNone) *out = reduction == kMean ? sum / counted : sum;
}

}  // namespace

KC_KERNEL("cross_entropy", "logits, target, *, ignore_index=-100, reduction='mean'", cross_entropy);

}  // namespace kc
