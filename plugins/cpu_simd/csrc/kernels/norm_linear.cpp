// targets: avx2 avx512_vnni neon
#include "kernels/strips.h"

namespace kc {
namespace {
namespace matmul {

void norm_linear(Call& call) {
  const View x = call.tensor("x", kFloats);
  Projection layer(call, x, "weight", "bias");
  const Source source(call, x);
  const bool is_activated = !call.is_none("activation"), is_gated = is_activated && !call.is_none("gate_weight");
  const Projection gate = is_gated ? Projection(call, x, "gate_weight", "gate_bias") : layer;
  require_weight_shape(call, gate.weight, layer.weight.outputs, width(x));
  const Activation activation = is_activated ? read_activation_or_relu(call) : Activation{};
  const Activated activated = {gate, is_gated ? &layer : nullptr, activation};
  const bool may_round = call.flag("quantize_input");
  layer.make_output(call, x);
  if (!layer.out.numel) return;

  const int64_t outputs = layer.weight.outputs, rows = layer.out.numel / outputs, step = rows_per_pass(rows, width(x));
  const Input input(call.scratch, step, may_round, layer.weight, gate.weight);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    source.fill({done, done + count}, input);
    if (is_activated) {
      activated.for_each_run(input, count, [&](int64_t row, int64_t first, int64_t length, const float* values) {
        layer.with_row(done + row, [&](auto* target) { convert(values, target + first, length); });
      });
    } else {
      parallel_pieces(count, outputs, product_work(layer.weight, count), [&](Range these, Range range, Arena& scratch) {
        layer.write(input, done, these, range, scratch);
      });
    }
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("norm_linear",
          "x, weight, bias=None, norm='rms', norm_weight=None, norm_bias=None, eps=1e-06, offset=0.0, "
          "activation=None, gate_weight=None, gate_bias=None, quantize_input=False",
          matmul::norm_linear);

}  // namespace kc
