#include "kernels/rms.h"

namespace kc {
namespace {

template <class In, class Out>
void add_and_normalize(const View& x, const View& residual, const RmsNorm& norm, const float* gains, Out* out,
                       Out* sums) {
  parallel_for(x.numel / norm.columns, 2.0 * x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> x_rows(x, begin, scratch), residual_rows(residual, begin, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const In *a = x_rows.next(), *b = residual_rows.next();
      Out* sum = sums + row * norm.columns;
      for_each_vector(norm.columns, [=](int64_t i, auto lanes) KC_INLINE {
        store(sum + i, load(a + i, lanes) + load(b + i, lanes), lanes);
      });
      // Read back, because the op normalizes the sum as rounded to x's dtype.
      norm.apply(sum, gains, out + row * norm.columns);
    }
  });
}

void add_rms_norm(Call& call) {
  const View x = call.tensor("x", kFloats), residual = call.tensor("residual", kFloats);
  const RmsNorm norm(call, x);
  call.require_shape(residual, x.rank, x.shape);
  const View out = call.output_like(x), sums = call.output_like(x);
  if (!x.numel) return;
  const float* gains = norm.gains(call.scratch);
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto in) {
      add_and_normalize<decltype(in)>(x, residual, norm, gains, reinterpret_cast<T*>(out.data),
                                      reinterpret_cast<T*>(sums.data));
    };
    with_row_type<T>(run, x, residual);
  });
}

}  // namespace

KC_KERNEL("add_rms_norm", "x, residual, weight=None, eps=1e-06, *, offset=0.0", add_rms_norm);

}  // namespace kc
