// targets: avx2 avx512_vnni neon
#include "kernels/activations.h"
#include "kernels/block.h"

namespace kc {
namespace {
namespace block {

// Gate and up are computed a strip at a time, so that they meet in the cache and only their product is stored.
void gated_strips(const Weight& gate, const Weight& up, Activation activation, const Input& input, Range rows,
                  Range outputs, Rows<float> inner, Arena& scratch) {
  constexpr int64_t kMostSums = 8192;
  const int64_t strip = smaller(outputs.size(), ceil_div(kMostSums, rows.size() * kPanel) * kPanel);
  const Rows<float> gates = take_rows<float>(scratch, rows.size(), strip);
  const Rows<float> ups = take_rows<float>(scratch, rows.size(), strip);
  for (int64_t first = outputs.begin; first < outputs.end; first += strip) {
    const Range these = {first, smaller(first + strip, outputs.end)};
    multiply(gate, input, rows, these, gates);
    multiply(up, input, rows, these, ups);
    for (int64_t r = 0; r < rows.size(); ++r)
      apply_gate(activation, gates[r], ups[r], inner[rows.begin + r] + first, these.size());
  }
}

void mlp_block(Call& call) {
  const View x = call.tensor("x", kFloats);
  call.require_rank(x, 1);
  const Weight gate = read_weight(call, "gate_weight");
  const int64_t hidden = width(x), features = gate.outputs;
  require_weight_shape(call, gate, features, hidden);
  const Weight up = read_projection(call, "up_weight", features, hidden);
  const Weight down = read_projection(call, "down_weight", hidden, features);
  const Activation activation = read_activation(call);
  const bool may_round = call.flag("quantize_input");
  const Stream stream(call, x);
  if (!x.numel) return;

  const int64_t rows = x.numel / hidden, step = rows_per_pass(rows, hidden + features);
  const Input normed(call.scratch, step, may_round, gate, up), activated(call.scratch, step, may_round, down);
  const Rows<float> inner = take_rows<float>(call.scratch, step, features);
  for (int64_t done = 0; done < rows; done += step) {
    const Range pass = {done, smaller(done + step, rows)};
    stream.normalize(pass, normed);
    parallel_pieces(pass.size(), features, 2 * product_work(gate, pass.size()),
                    [&](Range these, Range outputs, Arena& scratch) {
                      gated_strips(gate, up, activation, normed, these, outputs, inner, scratch);
                    });
    stream.add_product(pass, inner, activated, down, nullptr);
  }
}

}  // namespace block
}  // namespace

KC_KERNEL("mlp_block",
          "x, norm_weight, gate_weight, up_weight, down_weight, eps=1e-06, activation='silu', quantize_input=False",
          block::mlp_block);

}  // namespace kc
