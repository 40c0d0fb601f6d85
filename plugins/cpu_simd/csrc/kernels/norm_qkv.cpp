// targets: avx2 avx512_vnni neon
#include "kernels/projection.h"

namespace kc {
namespace {
namespace matmul {

// One pass over the three weights, so that the threads meet once. Each starts at a panel of their joint outputs.
void norm_qkv(Call& call) {
  const View x = call.tensor("x", kFloats);
  Projection parts[] = {{call, x, "q_weight", "q_bias"}, {call, x, "k_weight", "k_bias"},
                        {call, x, "v_weight", "v_bias"}};
  const Source source(call, x);
  const bool may_round = call.flag("quantize_input");
  int64_t rows = 0, starts[4] = {};
  for (Projection& part : parts) part.make_output(call, x);
  for (const Projection& part : parts)
    if (part.out.numel) rows = part.out.numel / part.weight.outputs;
  if (!rows) return;

  for (int i = 0; i < 3; ++i) starts[i + 1] = starts[i] + round_up(parts[i].weight.outputs, kPanel);
  const int64_t step = rows_per_pass(rows, width(x));
  const Input input(call.scratch, step, may_round, parts[0].weight, parts[1].weight, parts[2].weight);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    source.fill({done, done + count}, input);
    double work = 0;
    for (const Projection& part : parts) work += product_work(part.weight, count);
    parallel_pieces(count, starts[3], work, [&](Range these, Range outputs, Arena& scratch) {
      for (int i = 0; i < 3; ++i) {
        const Projection& part = parts[i];
        const Range own = {outputs.begin > starts[i] ? outputs.begin - starts[i] : 0,
                           smaller(outputs.end - starts[i], part.weight.outputs)};
        part.write(input, done, these, own, scratch);
      }
    });
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("norm_qkv",
          "x, q_weight, k_weight, v_weight, q_bias=None, k_bias=None, v_bias=None, norm='rms', norm_weight=None, "
          "norm_bias=None, eps=1e-06, offset=0.0, quantize_input=False",
          matmul::norm_qkv);

}  // namespace kc
