// The gradient of a softmax over the last dimension, from its input: p (grad - sum(grad p)).
#include "kernels/probabilities.h"
#include "kernels/row_writer.h"

namespace kc {
namespace {

void softmax_backward(Call& call) {
  const View grad = call.tensor("grad", kFloats), x = call.tensor("x", kFloats);
  call.require_shape(grad, x.rank, x.shape);
  const View out = call.output_like(x);
  if (!x.numel) return;
  const int64_t columns = width(x), rows = x.numel / columns;
  const bool streaming = should_stream(x, 3);
  const Sharing sharing(rows, columns);
  parallel_for(rows, sharing.rows_work, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<float> grads(grad, begin, scratch), xs(x, begin, scratch);
    const RowWriter writer(out, kSegment, streaming, scratch);
    Probabilities probabilities(columns, sharing, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const float *source = xs.next(), *g = grads.next(), *upcoming = grads.upcoming();
      probabilities.compute(source, xs.upcoming());
      double total = 0;
      probabilities.for_each_segment([&](int64_t first, int64_t count, const float* values, double scale) KC_INLINE {
        total += scale * sum_over(count, [=](int64_t i, auto lanes) KC_INLINE {
          return load(values + i) * load(g + first + i, lanes);
        });
      });
      const float mean = total;
      probabilities.for_each_segment([&](int64_t first, int64_t count, const float* values, float scale) KC_INLINE {
        writer.write(row * columns + first, count, [=](int64_t i, auto lanes) KC_INLINE {
          prefetch(upcoming, first + i);
          return load(values + i) * scale * (load(g + first + i, lanes) - mean);
        });
      });
    }
  });
}

}  // namespace

KC_KERNEL("softmax_backward", "grad, x", softmax_backward);

}  // namespace kc
