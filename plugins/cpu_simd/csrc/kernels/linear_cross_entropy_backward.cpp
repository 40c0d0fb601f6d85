// Computes the logits again, for the gradients that are asked for: a dense weight's, and the bias's in float32. `grad`
// is the gradient of each row's loss.
#include "kernels/head.h"

namespace kc {
namespace {

using namespace matmul;

void linear_cross_entropy_backward(Call& call) {
  const Head head(call);
  const bool for_weight = call.flag("for_weight"), for_bias = call.flag("for_bias");
  const View grad = call.tensor("grad", kF32), summaries = call.tensor("summaries", kF32);
  const int64_t shape[] = {head.x.shape[0], 3}, sides[] = {head.weight.outputs, head.weight.inputs};
  call.require_shape(grad, 1, shape);
  call.require_shape(summaries, 2, shape);
  if (!is_contiguous(summaries)) call.fail("summaries must be contiguous");
  if (for_weight && head.weight.bits) call.fail("a quantized weight has no gradient");
  const RowList of_weight = for_weight ? list_rows(call.scratch, call.output(head.weight.dtype, 2, sides)) : RowList{};
  char* of_bias = for_bias ? call.output(kF32, 1, sides).data : nullptr;

  // Half precision is rounded once, when all the rows have been added.
  const bool staged = for_weight && of_weight.dtype != kF32 && head.rows.count > head.height;
  const RowList stage = scratch_rows(call.scratch, staged ? head.tile.width : 0, sides[1]);
  for (Range classes = head.classes_from(0); classes.size(); classes = head.classes_from(classes.end)) {
    for (int64_t first = 0; first == 0 || first < head.rows.count; first += head.height) {
      const Range these = head.rows_from(first);
      const RowList slopes = head.for_each_row_of_logits(these, classes, [&](int64_t i, float* logits) {
        const int64_t row = head.kept[i], at = head.targets[row] - classes.begin;
        const Summary summary = read_as<Summary>(summaries.data + row * sizeof(Summary));
        const float factor = read_as<float>(grad.data + row * grad.strides[0]);
        const bool here = at >= 0 && at < classes.size();
        const float slope = here ? head.slope(logits[at]) : 0;
        head.exponentiate(logits, classes.size(), summary.peak, summary.share * factor);
        if (here) logits[at] = -summary.rest * slope * factor;
      });
      if (for_weight) {
        const RowList sums = staged ? stage.part(0, classes.size()) : of_weight.part(classes.begin, classes.size());
        KC_FLOAT_TARGET::transposed_times(slopes, head.rows.part(first, these.size()),
                                          {sums, nullptr, first ? &sums : nullptr});
      }
      if (for_bias) {
        char* row = of_bias + classes.begin * sizeof(float);
        const RowList sums = {&row, 1, classes.size(), kF32, sizeof(float)};
        sum_rows(slopes, {sums, nullptr, first ? &sums : nullptr});
      }
    }
    parallel_for(staged ? classes.size() : 0, 1.0 * classes.size() * sides[1], [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t n = begin; n < end; ++n)
        write_floats(reinterpret_cast<const float*>(stage.at[n]), of_weight, classes.begin + n, {0, sides[1]});
    });
  }
}

}  // namespace

KC_KERNEL("linear_cross_entropy_backward",
          "grad, summaries, x, weight, target, bias, ignore_index, softcap, for_weight, for_bias",
          linear_cross_entropy_backward);

}  // namespace kc
