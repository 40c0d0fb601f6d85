#include "kernels/rotation.h"
#include "kernels/rows.h"

namespace kc {
namespace {

template <class In, class Table, class Out>
void rotate_rows(const View& x, const View& cos, const View& sin, bool interleaved, Out* out) {
  const int64_t columns = width(x), pairs = width(cos);
  const bool streaming = should_stream(x, 2);
  parallel_for(x.numel / columns, 2.0 * x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<In> rows(x, begin, scratch);
    RowReader<Table> cosines(cos, begin, scratch), sines(sin, begin, scratch);
    for (int64_t row = begin; row < end; ++row) {
      const In* source = rows.next();
      Out* target = out + row * columns;
      if (interleaved)
        rotate_neighbours(source, cosines.next(), sines.next(), target, pairs);
      else
        rotate_halves(source, cosines.next(), sines.next(), target, pairs, streaming);
      if (2 * pairs < columns) convert(source + 2 * pairs, target + 2 * pairs, columns - 2 * pairs);
    }
  });
}

void rope(Call& call) {
  const View x = call.tensor("x", kFloats);
  View cos = call.tensor("cos", kFloats), sin = call.tensor("sin", kFloats);
  const bool interleaved = call.flag("interleaved");
  call.require_rank(x, 1);
  call.require_rank(cos, 1);
  call.require_rank(sin, 1);
  const long long pairs = width(cos), most = width(x) / 2;
  if (pairs > most) call.fail("cos must be at most half as wide as x: %lld, got %lld", most, pairs);
  if (width(sin) != pairs) call.fail("sin must be as wide as cos: %lld", pairs);
  int64_t* shape = take<int64_t>(call.scratch, x.rank);
  for (int d = 0; d < x.rank; ++d) shape[d] = d == x.rank - 1 ? pairs : x.shape[d];
  cos = call.broadcast(cos, x.rank, shape);
  sin = call.broadcast(sin, x.rank, shape);
  const View out = call.output_like(x);
  if (!x.numel) return;
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    T* target = reinterpret_cast<T*>(out.data);
    if (!pairs) return copy_rows(x, target);
    const auto run = [&](auto in) {
      using In = decltype(in);
      const auto rotate = [&](auto table) { rotate_rows<In, decltype(table)>(x, cos, sin, interleaved, target); };
      with_row_type<In>(rotate, cos, sin);
    };
    with_row_type<T>(run, x);
  });
}

}  // namespace

KC_KERNEL("rope", "x, cos, sin, *, interleaved=False", rope);

}  // namespace kc
