// Returns the gradients that are asked for, in the order of the parameters. All but that of q are sums, and float32.
#include "kernels/attention.h"

namespace kc {
namespace {

void attention_backward(Call& call) {
  AttentionGradients grads = {};
  grads.out = call.tensor("grad", kFloats);
  const Attention given = read_attention(call);
  const View &q = given.q, &k = given.k, &v = given.v;
  const int64_t out_shape[] = {q.shape[0], q.shape[1], q.shape[2], v.shape[3]};
  call.require_shape(grads.out, 4, out_shape);

  // An empty output's address means nothing.
  const auto output = [&](const View& like, DType dtype) {
    const View made = call.output(dtype, like.rank, like.shape);
    return made.numel ? made : View{};
  };
  if (call.flag("for_q")) grads.q = output(q, q.dtype);
  if (call.flag("for_k")) grads.k = output(k, kF32);
  if (call.flag("for_v")) grads.v = output(v, kF32);
  if (call.flag("for_mask")) {
    const View sums = output(call.tensor("mask", kFloats), kF32);
    if (sums.data) __builtin_memset(sums.data, 0, sums.numel * sizeof(float));
    // A bias that all of a row's keys share changes no weight.
    if (sums.data && width(sums) > 1) grads.mask = call.broadcast(sums, 4, given.mask.shape);
  }
  attend_backward(given, grads, call.scratch);
}

}  // namespace

KC_KERNEL("attention_backward",
          "grad, q, k, v, mask=None, *, causal=False, scale=None, window=None, softcap=None, "
          "for_q=True, for_k=True, for_v=True, for_mask=False",
          attention_backward);

}  // namespace kc
