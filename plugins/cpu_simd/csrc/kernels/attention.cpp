#include "kernels/attention.h"

namespace kc {
namespace {

void attention(Call& call) {
  const View q = call.tensor("q", kFloats), k = call.tensor("k", q.dtype), v = call.tensor("v", q.dtype);
  call.require_rank(q, 4, 4);
  call.require_rank(k, 4, 4);
  call.require_rank(v, 4, 4);
  const int64_t batch = q.shape[0], heads = q.shape[1], queries = q.shape[2], key_heads = k.shape[1], keys = k.shape[2];
  const int64_t k_shape[] = {batch, key_heads, keys, q.shape[3]}, v_shape[] = {batch, key_heads, keys, v.shape[3]};
  const int64_t scores_shape[] = {batch, heads, queries, keys}, out_shape[] = {batch, heads, queries, v.shape[3]};
  call.require_shape(k, 4, k_shape);
  call.require_shape(v, 4, v_shape);
  if (heads != key_heads && (!key_heads || heads < key_heads || heads % key_heads))
    call.fail("k must have a divisor of the %lld heads of q, got %lld", static_cast<long long>(heads),
              static_cast<long long>(key_heads));
  View mask = call.optional_tensor("mask", kFloats | kBool);
  if (mask.name) mask = call.broadcast(mask, 4, scores_shape);

  const bool causal = call.flag("causal");
  const float scale = read_scale(call, q.shape[3]);
  const int64_t window = read_window(call, keys);
  const float softcap = read_softcap(call);
  attend({q, k, v, call.output(q.dtype, 4, out_shape), mask, causal, scale, window, softcap}, call.scratch);
}

}  // namespace

KC_KERNEL("attention", "q, k, v, mask=None, *, causal=False, scale=None, window=None, softcap=None", attention);

}  // namespace kc
