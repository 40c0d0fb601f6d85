#include "kernels/rms.h"

namespace kc {
namespace {

template <class In, class Out>
void normalize_rows(const View& x, const RmsNorm& norm, const float* gains, const View& out) {
  const bool streaming = should_stream(out, 2);
  parallel_for(x.numel / norm.columns, 2.0 * x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> rows(x, begin, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const In* source = rows.next();
      norm.apply(source, gains, reinterpret_cast<Out*>(out.data) + row * norm.columns, streaming, rows.upcoming());
    }
  });
}

void rms_norm(Call& call) {
  const View x = call.tensor("x", kFloats);
  const RmsNorm norm(call, x);
  const View out = call.output_like(x);
  if (!x.numel) return;
  const float* gains = norm.gains(call.scratch);
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    with_row_type<T>([&](auto in) { normalize_rows<decltype(in), T>(x, norm, gains, out); }, x);
  });
}

}  // namespace

KC_KERNEL("rms_norm", "x, weight=None, eps=1e-06, *, offset=0.0", rms_norm);

}  // namespace kc
