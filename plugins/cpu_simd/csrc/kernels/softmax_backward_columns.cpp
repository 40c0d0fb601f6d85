// The gradient of a softmax over the middle one of three dimensions, from its result p: p (grad - sum(grad p)).
#include "kernels/panels.h"
#include "kernels/row_writer.h"

namespace kc {
namespace {

constexpr int64_t kWidest = 512, kRowsInFloat = 64;

// The panel's rows are one whole softmax for each of its columns.
void differentiate(const Panel& panel, const View& grad, const View& result, const View& out) {
  Arena scratch;
  const int64_t count = panel.count;
  const View grad_part = panel.of(grad, scratch), result_part = panel.of(result, scratch);
  alignas(64) float sums[kWidest] = {};
  double totals[kWidest] = {};
  RowReader<float> grads(grad_part, panel.begin, scratch), results(result_part, panel.begin, scratch);
  for (int64_t row = panel.begin; row < panel.end;) {
    for (const int64_t end = smaller(panel.end, row + kRowsInFloat); row < end; ++row) {
      const float *g = grads.next(), *p = results.next();
      for_each_vector(count, [&](int64_t i, auto lanes) KC_INLINE {
        store(sums + i, mul_add(load(g + i, lanes), load(p + i, lanes), load(sums + i)));
      });
    }
    for (int64_t i = 0; i < count; ++i) totals[i] += sums[i], sums[i] = 0;
  }
  for (int64_t i = 0; i < count; ++i) sums[i] = totals[i];

  grads = {grad_part, panel.begin, scratch};
  results = {result_part, panel.begin, scratch};
  const RowWriter writer(out, count, false, scratch);
  for (int64_t row = panel.begin; row < panel.end; ++row) {
    const float *g = grads.next(), *p = results.next();
    writer.write(row * width(out) + panel.first, count, [&](int64_t i, auto lanes) KC_INLINE {
      return load(p + i, lanes) * (load(g + i, lanes) - load(sums + i));
    });
  }
}

void softmax_backward_columns(Call& call) {
  const View grad = call.tensor("grad", kFloats), result = call.tensor("result", kFloats);
  call.require_rank(result, 3, 3);
  call.require_shape(grad, 3, result.shape);
  const View out = call.output_like(result);
  if (!out.numel) return;
  const int64_t length = out.shape[1], columns = out.shape[2];
  // An even number of equal panels lets two threads share even one matrix.
  const int64_t step = ceil_div(ceil_div(columns, 2 * ceil_div(columns, 2 * kWidest)), 64) * 64;
  const int64_t panels = ceil_div(columns, step);
  parallel_for(out.shape[0] * panels, 3.0 * out.numel, [&](int64_t begin, int64_t end, Arena&) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % panels * step, row = task / panels * length;
      differentiate({first, smaller(step, columns - first), row, row + length}, grad, result, out);
    }
  });
}

}  // namespace

KC_KERNEL("softmax_backward_columns", "grad, result", softmax_backward_columns);

}  // namespace kc
