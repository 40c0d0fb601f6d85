// The gradient of a softmax over the last dimension, from its result p: p (grad - sum(grad p)).
#include "kernels/row_writer.h"

namespace kc {
namespace {

void softmax_backward(Call& call) {
  const View grad = call.tensor("grad", kFloats), result = call.tensor("result", kFloats);
  call.require_shape(grad, result.rank, result.shape);
  const View out = call.output_like(result);
  if (!out.numel) return;
  const int64_t columns = width(out);
  const bool streaming = should_stream(out, 3);
  parallel_for(out.numel / columns, 3.0 * out.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<float> grads(grad, begin, scratch), results(result, begin, scratch);
    const RowWriter writer(out, columns, streaming, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const float *g = grads.next(), *p = results.next(), *next_g = grads.upcoming(), *next_p = results.upcoming();
      const float mean = sum_over(columns, [=](int64_t i, auto lanes) KC_INLINE {
        return load(g + i, lanes) * load(p + i, lanes);
      });
      writer.write(row * columns, columns, [=](int64_t i, auto lanes) KC_INLINE {
        prefetch(next_g, i);
        prefetch(next_p, i);
        return load(p + i, lanes) * (load(g + i, lanes) - mean);
      });
    }
  });
}

}  // namespace

KC_KERNEL("softmax_backward", "grad, result", softmax_backward);

}  // namespace kc
