// targets: avx2 avx512_vnni neon
#include "kernels/activations.h"
#include "kernels/projection.h"

namespace kc {
namespace {
namespace matmul {

// A strip at a time, so that a gate and what it multiplies meet in the cache. Without a gate, `gate` is `layer`.
void activated_strips(const Projection& layer, const Projection& gate, Activation activation, const Input& input,
                      int64_t done, Range rows, Range outputs, Arena& scratch) {
  constexpr int64_t kMostSums = 8192;
  const int64_t strip = smaller(outputs.size(), ceil_div(kMostSums, rows.size() * kPanel) * kPanel);
  const bool is_gated = &gate != &layer;
  const Rows<float> gates = take_rows<float>(scratch, rows.size(), strip);
  const Rows<float> ups = take_rows<float>(scratch, is_gated ? rows.size() : 1, strip);
  for (int64_t i = 0; !is_gated && i < strip; ++i) ups[0][i] = 1;
  for (int64_t first = outputs.begin; first < outputs.end; first += strip) {
    const Range these = {first, smaller(first + strip, outputs.end)};
    multiply(gate.weight, input, rows, these, gates);
    if (is_gated) multiply(layer.weight, input, rows, these, ups);
    for (int64_t r = 0; r < rows.size(); ++r) {
      gate.add_bias(first, these.size(), gates[r]);
      if (is_gated) layer.add_bias(first, these.size(), ups[r]);
      apply_gate(activation, gates[r], ups[is_gated ? r : 0], gates[r], these.size());
      layer.with_row(done + rows.begin + r, [&](auto* target) { convert(gates[r], target + first, these.size()); });
    }
  }
}

void norm_linear(Call& call) {
  const View x = call.tensor("x", kFloats);
  Projection layer(call, x, "weight", "bias");
  const Source source(call, x);
  const bool is_activated = !call.is_none("activation"), is_gated = is_activated && !call.is_none("gate_weight");
  const Activation activation = is_activated ? read_activation_or_relu(call) : Activation{};
  const Projection gate = is_gated ? Projection(call, x, "gate_weight", "gate_bias") : layer;
  require_weight_shape(call, gate.weight, layer.weight.outputs, width(x));
  const bool may_round = call.flag("quantize_input");
  layer.make_output(call, x);
  if (!layer.out.numel) return;

  const int64_t outputs = layer.weight.outputs, rows = layer.out.numel / outputs, step = rows_per_pass(rows, width(x));
  const Input input(call.scratch, step, may_round, layer.weight, gate.weight);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    source.fill({done, done + count}, input);
    const double work = (1 + is_gated) * product_work(layer.weight, count);
    parallel_pieces(count, outputs, work, [&](Range these, Range range, Arena& scratch) {
      if (is_activated)
        return activated_strips(layer, is_gated ? gate : layer, activation, input, done, these, range, scratch);
      layer.write(input, done, these, range, scratch);
    });
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("norm_linear",
          "x, weight, bias=None, norm='rms', norm_weight=None, norm_bias=None, eps=1e-06, offset=0.0, "
          "activation=None, gate_weight=None, gate_bias=None, quantize_input=False",
          matmul::norm_linear);

}  // namespace kc
