#include "kernels/centred.h"

namespace kc {
namespace {

template <class In, class Out>
void normalize_rows(const View& x, const LayerNorm& norm, Out* out) {
  parallel_for(x.numel / norm.columns, 2.0 * x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> rows(x, begin, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const In* source = rows.next();
      norm.apply(source, rows.upcoming(), out + row * norm.columns);
    }
  });
}

void layer_norm(Call& call) {
  const View x = call.tensor("x", kFloats);
  const View weight = call.optional_tensor("weight", kFloats), bias = call.optional_tensor("bias", kFloats);
  const double eps = call.number("eps");
  const int64_t columns = width(x);
  call.require_rank(x, 1);
  if (weight.name) call.require_shape(weight, 1, &columns);
  if (bias.name) call.require_shape(bias, 1, &columns);
  const View out = call.output_like(x);
  if (!x.numel) return;
  const LayerNorm norm{columns, vector_or(weight, 1, columns, call.scratch), vector_or(bias, 0, columns, call.scratch),
                       eps, should_stream(out, 2)};
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    with_row_type<T>([&](auto in) { normalize_rows<decltype(in)>(x, norm, reinterpret_cast<T*>(out.data)); }, x);
  });
}

}  // namespace

KC_KERNEL("layer_norm", "x, weight=None, bias=None, eps=1e-05", layer_norm);

}  // namespace kc
