#include "kernels/rms.h"

namespace kc {
namespace {

inline void stream_bytes(void* target, const void* source, int64_t bytes) {
  const int64_t whole = (reinterpret_cast<uintptr_t>(target) | bytes) % 64 ? 0 : bytes;
  for (int64_t i = 0; i < whole; i += sizeof(F32))
    stream(static_cast<char*>(target) + i, read_as<F32>(static_cast<const char*>(source) + i));
  if (!whole) __builtin_memcpy(target, source, bytes);
}

template <class In, class Out>
void add_and_normalize(const View& x, const View& residual, const RmsNorm& norm, const float* gains, Out* out,
                       Out* sums) {
  const int64_t columns = norm.columns;
  // Streamed sums cannot be read back cheaply, so they are staged in a row that stays in cache.
  const bool streaming = should_stream(x, 4) && columns <= kLongestStagedRow;
  parallel_for(x.numel / columns, 4.0 * x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> x_rows(x, begin, scratch), residual_rows(residual, begin, scratch);
    Out* staged = streaming ? take<Out>(scratch, columns) : nullptr;
    for (int64_t row = begin; row < end; ++row) {
      const In *a = x_rows.next(), *b = residual_rows.next(), *upcoming = residual_rows.upcoming();
      Out* sum = streaming ? staged : sums + row * columns;
      write_row(sum, columns, false, [=](int64_t i, auto lanes) KC_INLINE {
        prefetch(upcoming, i);
        return load(a + i, lanes) + load(b + i, lanes);
      });
      if (streaming) stream_bytes(sums + row * columns, staged, columns * sizeof(Out));
      // Read back, because the op normalizes the sum as rounded to x's dtype.
      norm.apply(sum, gains, out + row * columns, streaming, x_rows.upcoming());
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
