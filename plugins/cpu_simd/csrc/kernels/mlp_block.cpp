// targets: avx2 avx512_vnni neon
#include "kernels/block.h"
#include "kernels/strips.h"

namespace kc {
namespace {
namespace block {

void mlp_block(Call& call) {
  const View x = call.tensor("x", kFloats);
  const Projection gate(call, x, "gate_weight", nullptr), up(call, x, "up_weight", nullptr);
  const int64_t hidden = width(x), features = gate.weight.outputs;
  require_weight_shape(call, up.weight, features, hidden);
  const Weight down = read_projection(call, "down_weight", hidden, features);
  const Activated inner = {gate, &up, read_activation(call)};
  const bool may_round = call.flag("quantize_input");
  const Stream stream(call, x);
  if (!x.numel) return;

  const int64_t rows = x.numel / hidden, step = rows_per_pass(rows, hidden + features);
  const Input normed(call.scratch, step, may_round, gate.weight, up.weight);
  const Input activated(call.scratch, step, may_round, down);
  for (int64_t done = 0; done < rows; done += step) {
    const Range pass = {done, smaller(done + step, rows)};
    stream.normalize(pass, normed);
    inner.feed(normed, pass.size(), activated);
    stream.add_product(pass, activated, down, nullptr);
  }
}

}  // namespace block
}  // namespace

KC_KERNEL("mlp_block",
          "x, norm_weight, gate_weight, up_weight, down_weight, eps=1e-06, activation='silu', quantize_input=False",
          block::mlp_block);

}  // namespace kc
