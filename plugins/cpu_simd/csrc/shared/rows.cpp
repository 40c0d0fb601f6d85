// Copying rows that cannot be read in place.
#include "kernels/rows.h"

namespace kc {
namespace {

template <class T>
void gather(const char* source, int64_t rows, int64_t step, int64_t columns, int64_t stride, float* target,
            int64_t pitch) {
  if (stride == sizeof(T) && rows == 1) return convert(reinterpret_cast<const T*>(source), target, columns);
  const auto copy = [=](int64_t column, int64_t count) KC_INLINE {
    for (int64_t row = 0; row < rows; ++row) {
      const char* first = source + row * step + column * stride;
      T values[kLanes] = {};
#pragma GCC unroll 16
      for (int i = 0; i < count; ++i) values[i] = read_as<T>(first + i * stride);
      store(target + row * pitch + column, load(values));
    }
  };
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) copy(column, kLanes);
  if (column < columns) copy(column, columns % kLanes);
}

}  // namespace

void KC_TARGET::gather_rows(DType dtype, const char* source, int64_t rows, int64_t step, int64_t columns,
                            int64_t stride, float* target, int64_t pitch) {
  with_float_type(dtype, [&](auto element) {
    gather<decltype(element)>(source, rows, step, columns, stride, target, pitch);
  });
}

}  // namespace kc
