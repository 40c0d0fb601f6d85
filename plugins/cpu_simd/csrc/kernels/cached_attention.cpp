// targets: avx2 avx512 neon
#include "kernels/attention.h"
#include "kernels/rms.h"
#include "kernels/rotation.h"

namespace kc {
namespace {

// The same view with its heads and its tokens swapped, so that a token's heads are neighbouring rows.
View by_token(View view, Arena& scratch) {
  int64_t *shape = take<int64_t>(scratch, 4), *strides = take<int64_t>(scratch, 4);
  const int order[] = {0, 2, 1, 3};
  for (int d = 0; d < 4; ++d) shape[d] = view.shape[order[d]], strides[d] = view.strides[order[d]];
  view.shape = shape, view.strides = strides;
  return view;
}

// Takes each token's heads through norm and rotation, into the queries and the cache.
struct Tokens {
  View q, k, v, keys, values;  // the first three by token
  View cos, sin;               // broadcast over the batch
  int64_t pairs;
  bool interleaved;
  const float *q_gains, *k_gains;
  RmsNorm norm;

  void prepare(float* queries) const {
    const int64_t seq = q.shape[1], heads = q.shape[2], key_heads = k.shape[2], dim = norm.columns;
    parallel_for(q.shape[0] * seq, 3.0 * (q.numel + 2 * k.numel), [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> new_q(q, begin * heads, scratch), new_k(k, begin * key_heads, scratch);
      RowReader<float> new_v(v, begin * key_heads, scratch);
      // Without pairs there are no tables, and the readers get a view that they can walk.
      RowReader<float> cosines(pairs ? cos : k, pairs ? begin : 0, scratch);
      RowReader<float> sines(pairs ? sin : k, pairs ? begin : 0, scratch);
      float *normed = take<float>(scratch, dim), *key = take<float>(scratch, dim);
      for (int64_t token = begin; token < end; ++token) {
        const float *c = pairs ? cosines.next() : nullptr, *s = pairs ? sines.next() : nullptr;
        const auto turn = [&](const float* head, const float* gains, float* target) {
          if (gains) norm.apply(head, gains, normed), round_to(q.dtype, normed, dim), head = normed;
          interleaved ? rotate_neighbours(head, c, s, target, pairs) : rotate_halves(head, c, s, target, pairs);
          convert(head + 2 * pairs, target + 2 * pairs, dim - 2 * pairs);
        };
        const int64_t sample = token / seq, place = keys.shape[2] - seq + token % seq;
        for (int64_t head = 0; head < heads; ++head)
          turn(new_q.next(), q_gains, queries + (token * heads + head) * dim);
        round_to(q.dtype, queries + token * heads * dim, heads * dim);
        for (int64_t head = 0; head < key_heads; ++head) {
          turn(new_k.next(), k_gains, key);
          write_head(key, keys, sample, head, place);
          write_head(new_v.next(), values, sample, head, place);
        }
      }
    });
  }
};

void cached_attention(Call& call) {
  const View q = call.tensor("q", kFloats), k = call.tensor("k", q.dtype), v = call.tensor("v", q.dtype);
  const View keys = call.tensor("keys", q.dtype), values = call.tensor("values", q.dtype);
  call.require_rank(q, 4, 4);
  call.require_rank(keys, 4, 4);
  const int64_t batch = q.shape[0], heads = q.shape[1], seq = q.shape[2], dim = q.shape[3];
  const int64_t key_heads = keys.shape[1], total = keys.shape[2];
  const int64_t new_shape[] = {batch, key_heads, seq, dim}, cache_shape[] = {batch, key_heads, total, dim};
  call.require_shape(k, 4, new_shape);
  call.require_shape(v, 4, new_shape);
  call.require_shape(keys, 4, cache_shape);
  call.require_shape(values, 4, cache_shape);
  int64_t row;
  if (total < seq || !key_heads || !dim || heads < key_heads || heads % key_heads ||
      __builtin_mul_overflow(heads, dim, &row))
    call.fail("keys must be [batch, key heads, total, dim], with a divisor of q's heads and a place for each token");

  View cos = call.optional_tensor("cos", kFloats), sin = call.optional_tensor("sin", kFloats);
  if (!cos.name != !sin.name) call.fail("cos and sin must both be tensors, or both None");
  if (cos.name) {
    call.require_rank(cos, 3, 3);
    call.require_shape(sin, 3, cos.shape);
    if (cos.shape[2] > dim / 2) call.fail("cos must have at most one angle for each pair of a head's features");
  }
  const int64_t pairs = cos.name ? cos.shape[2] : 0;
  const int64_t table_shape[] = {batch, seq, pairs}, scores_shape[] = {batch, heads, seq, total};
  if (cos.name) cos = call.broadcast(cos, 3, table_shape), sin = call.broadcast(sin, 3, table_shape);
  View mask = call.optional_tensor("mask", kFloats | kBool);
  if (mask.name) mask = call.broadcast(mask, 4, scores_shape);
  const bool causal = call.flag("causal"), interleaved = call.flag("interleaved");
  const float scale = read_scale(call, dim), softcap = read_softcap(call), offset = call.number("offset");
  const Tokens tokens = {by_token(q, call.scratch), by_token(k, call.scratch), by_token(v, call.scratch), keys, values,
                         cos, sin, pairs, interleaved, read_floats(call, "q_norm", dim, offset),
                         read_floats(call, "k_norm", dim, offset), RmsNorm(dim, call.number("eps"))};
  const int64_t out_shape[] = {batch, seq, row};
  const View out = call.output(q.dtype, 3, out_shape);
  if (!out.numel) return;

  float* queries = take<float>(call.scratch, out.numel);
  tokens.prepare(queries);
  const View q_view = by_head(queries, kF32, row, q.shape, call.scratch);
  const View out_view = by_head(out.data, out.dtype, row, q.shape, call.scratch);
  attend({q_view, keys, values, out_view, mask, causal, scale, 0, softcap}, call.scratch);
}

}  // namespace

KC_KERNEL("cached_attention",
          "q, k, v, keys, values, cos=None, sin=None, mask=None, causal=False, scale=None, softcap=None, "
          "interleaved=False, q_norm=None, k_norm=None, eps=1e-06, offset=0.0",
          cached_attention);

}  // namespace kc
