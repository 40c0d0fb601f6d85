// The gradient of the logits, from the logits: softmax(row) - one_hot(target), times the gradient of the row's loss.
#include "kernels/probabilities.h"
#include "kernels/row_writer.h"
#include "kernels/targets.h"

namespace kc {
namespace {

void cross_entropy_backward(Call& call) {
  const View grad = call.tensor("grad", kFloats);
  const View logits = call.tensor("logits", kFloats), target = call.tensor("target", kIntegers);
  const int64_t ignore_index = call.integer("ignore_index");
  const int reduction = call.choice("reduction", {"mean", "sum", "none"});
  call.require_rank(logits, 2, 2);
  const int64_t rows = logits.shape[0], classes = logits.shape[1];
  call.require_shape(target, 1, &rows);
  call.require_shape(grad, reduction == kNone, &rows);
  const int64_t* targets = read_targets(call, target, classes, ignore_index);
  const View out = call.output_like(logits);
  if (!logits.numel) return;
  int64_t counted = 0;
  for (int64_t row = 0; row < rows; ++row) counted += targets[row] != kIgnored;
  const int64_t divisor = reduction == kMean ? counted : 1, grad_step = grad.rank ? grad.strides[0] : 0;
  const bool streaming = should_stream(logits, 2);
  const Sharing sharing(rows, classes);
  parallel_for(rows, sharing.rows_work, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<float> reader(logits, begin, scratch);
    const RowWriter writer(out, kSegment, streaming, scratch);
    Probabilities probabilities(classes, sharing, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const float* x = reader.next();
      if (targets[row] == kIgnored) {
        __builtin_memset(out.data + row * classes * out.itemsize, 0, classes * out.itemsize);
        continue;
      }
      probabilities.compute(x, reader.upcoming());
      const double weight = read_number(grad.data + row * grad_step, grad.dtype) / divisor;
      probabilities.for_each_segment([&](int64_t first, int64_t count, float* values, double scale) KC_INLINE {
        const int64_t chosen = targets[row] - first;
        float factor = scale * weight;
        if (chosen >= 0 && chosen < count) {
          const float less_one = (values[chosen] * scale - 1) * weight;
          for (int64_t i = 0; i < count; i += kLanes) store(values + i, load(values + i) * factor);
          values[chosen] = less_one;
          factor = 1;
        }
        const auto value = [=](int64_t i, auto) KC_INLINE { return load(values + i) * factor; };
        writer.write(row * classes + first, count, value);
      });
    }
  });
}

}  // namespace

KC_KERNEL("cross_entropy_backward", "grad, logits, target, ignore_index, reduction", cross_entropy_backward);

}  // namespace kc
