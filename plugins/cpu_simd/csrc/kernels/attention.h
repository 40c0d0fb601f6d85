// Attention, for the attention kernel and for kernels that contain one.
#pragma once

#include "kernels/kernel.h"

namespace kc {

// The views are [batch, heads, seq, dim] with shapes that agree, each of any float dtype and strides, except that the
// last dimension of `out` is dense. Only their data, dtype, shape and strides are read.
struct Attention {
  View q, k, v, out;
  View mask;  // broadcast to [batch, heads, queries, keys]; its data is null if there is none
  bool causal;
  float scale;
  int64_t window;  // 0 for none
  float softcap;   // 0 for none
};

// The gradient of `out`, of any float dtype and strides, and those to compute from it. These are contiguous, or have no
// data if they are not wanted. All but `q` are float32. `mask` is zeros, and is broadcast, though not over the keys.
struct AttentionGradients {
  View out, q, k, v, mask;
};

namespace KC_FLOAT_TARGET {
// These run their own parallel regions, so they are called from outside any.
void attend(const Attention& attention, Arena& scratch);
void attend_backward(const Attention& attention, const AttentionGradients& grads, Arena& scratch);  // reads no `out`
}  // namespace KC_FLOAT_TARGET

namespace {

using KC_FLOAT_TARGET::attend;
using KC_FLOAT_TARGET::attend_backward;

inline float read_scale(Call& call, int64_t dim) {
  return call.is_none("scale") ? 1 / __builtin_sqrt(dim) : call.number("scale");
}

inline int64_t read_window(Call& call, int64_t keys) {
  if (call.is_none("window")) return 0;
  const double given = call.number("window");  // it may not fit in 64 bits
  if (!(given >= 1)) call.fail("window must be at least 1, or None; got %g", given);
  return given < keys ? call.integer("window") : 0;
}

inline float read_softcap(Call& call) {
  // Beyond these, a cap flattens every score or changes none, and it or its inverse would leave float32's range.
  constexpr double kLowest = 1e-30, kHighest = 1e30;
  if (call.is_none("softcap")) return 0;
  const double given = call.number("softcap");
  if (!(given > 0 && given < __builtin_inf())) call.fail("softcap must be finite and positive, or None; got %g", given);
  return given < kLowest ? kLowest : given > kHighest ? kHighest : given;
}

// The arguments of the op itself, without `out`.
inline Attention read_attention(Call& call) {
  const View q = call.tensor("q", kFloats), k = call.tensor("k", q.dtype), v = call.tensor("v", q.dtype);
  call.require_rank(q, 4, 4);
  call.require_rank(k, 4, 4);
  call.require_rank(v, 4, 4);
  const int64_t batch = q.shape[0], heads = q.shape[1], queries = q.shape[2], key_heads = k.shape[1], keys = k.shape[2];
  const int64_t k_shape[] = {batch, key_heads, keys, q.shape[3]}, v_shape[] = {batch, key_heads, keys, v.shape[3]};
  const int64_t scores_shape[] = {batch, heads, queries, keys};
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
  return {q, k, v, {}, mask, causal, scale, window, softcap};
}

inline char* address(const View& view, int64_t batch, int64_t head, int64_t index) {
  return view.data + batch * view.strides[0] + head * view.strides[1] + index * view.strides[2];
}

// A model's prompt, padded batch and decoding step may each be fused in another way. They get the same bits because a
// fused kernel rounds to the model's dtype wherever a smaller one would store its result.
inline void round_to(DType dtype, float* values, int64_t count) {
  if (dtype == kF32) return;
  for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE {
    const F32 exact = load(values + i, lanes);
    store(values + i, dtype == kBF16 ? from_bfloat(to_bfloat(exact)) : from_half(to_half(exact)), lanes);
  });
}

inline void write_head(const float* head, const View& cache, int64_t sample, int64_t index, int64_t place) {
  char* target = address(cache, sample, index, place);
  with_float_type(cache.dtype, [&](auto element) {
    using T = decltype(element);
    if (cache.strides[3] == sizeof(T)) return convert(head, reinterpret_cast<T*>(target), cache.shape[3]);
    for (int64_t i = 0; i < cache.shape[3]; ++i)
      convert(head + i, reinterpret_cast<T*>(target + i * cache.strides[3]), 1);
  });
}

// Rows of whole heads, `pitch` elements apart, as [batch, heads, seq, dim].
inline View by_head(void* data, DType dtype, int64_t pitch, const int64_t* shape, Arena& scratch) {
  const int itemsize = dtype == kF32 ? 4 : 2;
  int64_t* strides = take<int64_t>(scratch, 4);
  strides[3] = itemsize;
  strides[2] = pitch * itemsize;
  strides[1] = shape[3] * itemsize;
  strides[0] = shape[2] * strides[2];
  const int64_t count = shape[0] * shape[1] * shape[2] * shape[3];
  return {"heads", static_cast<char*>(data), dtype, itemsize, 4, count, shape, strides};
}

}  // namespace
}  // namespace kc
