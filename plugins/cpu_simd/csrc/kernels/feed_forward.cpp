// targets: avx2 avx512_vnni neon
#include "kernels/strips.h"

namespace kc {
namespace {
namespace matmul {

void feed_forward(Call& call) {
  const View x = call.tensor("x", kFloats);
  const Projection up(call, x, "up_weight", "up_bias");
  const int64_t hidden = width(x);
  const Weight down = read_projection(call, "down_weight", hidden, up.weight.outputs);
  const float* bias = read_floats(call, "down_bias", hidden);
  const Activated inner = {up, nullptr, read_activation_or_relu(call)};
  const LayerNorm first_norm = read_layer_norm(call, hidden, "norm_weight", "norm_bias");
  const LayerNorm last_norm = read_layer_norm(call, hidden, "last_norm_weight", "last_norm_bias");
  const bool post_norm = call.flag("post_norm"), may_round = call.flag("quantize_input");
  const View out = call.output_like(x);
  if (!x.numel) return;

  const int64_t rows = x.numel / hidden, step = rows_per_pass(rows, hidden + down.inputs);
  const Input normed(call.scratch, step, may_round, up.weight), activated(call.scratch, step, may_round, down);
  const Rows<float> stream = take_rows<float>(call.scratch, step, hidden);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    parallel_for(count, 6.0 * count * hidden, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(x, done + begin, scratch);
      for (int64_t row = begin; row < end; ++row) {
        const float* values = reader.next();
        first_norm.apply(values, values, stream[row]);
        normed.set_row(row, stream[row]);
        if (!post_norm) convert(values, stream[row], hidden);
      }
    });
    inner.feed(normed, count, activated);
    parallel_multiply(down, activated, count, [&](int64_t row, int64_t first, int64_t length, const float* sums) {
      float* target = stream[row] + first;
      for_each_vector(length, [=](int64_t i, auto lanes) KC_INLINE {
        const F32 product = bias ? load(sums + i, lanes) + load(bias + first + i, lanes) : load(sums + i, lanes);
        store(target + i, load(target + i, lanes) + product, lanes);
      });
    });
    parallel_for(count, 3.0 * count * hidden, [&](int64_t begin, int64_t end, Arena&) {
      with_float_type(out.dtype, [&](auto element) {
        for (int64_t row = begin; row < end; ++row) {
          auto* target = reinterpret_cast<decltype(element)*>(out.data) + (done + row) * hidden;
          if (post_norm)
            last_norm.apply(stream[row], stream[row], target);
          else
            convert(stream[row], target, hidden);
        }
      });
    });
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("feed_forward",
          "x, up_weight, down_weight, up_bias=None, down_bias=None, activation='gelu', norm_weight=None, "
          "norm_bias=None, eps=1e-05, post_norm=False, last_norm_weight=None, last_norm_bias=None, "
          "quantize_input=False",
          matmul::feed_forward);

}  // namespace kc
