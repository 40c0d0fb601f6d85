// Returns the gradients that are needed, of cos and sin. That of x is `rope` itself, by the opposite angles.
#include "kernels/row_writer.h"

namespace kc {
namespace {

// The view, with the dimensions over which the table is broadcast moved next to the last: the rows that shared a row of
// the table then follow each other.
View grouped_by(const View& table, View view, Arena& scratch) {
  int64_t *shape = take<int64_t>(scratch, view.rank), *strides = take<int64_t>(scratch, view.rank);
  int taken = 0;
  const auto append = [&](int d) { shape[taken] = view.shape[d], strides[taken++] = view.strides[d]; };
  for (int broadcast = 0; broadcast < 2; ++broadcast)
    for (int d = 0, own = table.rank - view.rank; d < view.rank - 1; ++d, ++own)
      if ((own < 0 || table.shape[own] == 1) == broadcast) append(d);
  append(view.rank - 1);
  view.shape = shape;
  view.strides = strides;
  return view;
}

// Pair i is features kStep * i and kStep * i + apart.
template <int kStep>
void add_row(const float* grad, const float* x, int64_t pairs, int64_t apart, double* to_cos, double* to_sin) {
  const auto at = [](const float* row, int64_t i) KC_INLINE { return read_as<float>(row + i); };
  for (int64_t i = 0; to_cos && i < pairs; ++i)
    to_cos[i] += at(grad, kStep * i) * at(x, kStep * i) + at(grad, kStep * i + apart) * at(x, kStep * i + apart);
  for (int64_t i = 0; to_sin && i < pairs; ++i)
    to_sin[i] += at(grad, kStep * i + apart) * at(x, kStep * i) - at(grad, kStep * i) * at(x, kStep * i + apart);
}

void rope_backward_tables(Call& call) {
  View grad = call.tensor("grad", kFloats), x = call.tensor("x", kFloats);
  const View cos = call.tensor("cos", kFloats), sin = call.tensor("sin", kFloats);
  const bool interleaved = call.flag("interleaved");
  call.require_rank(x, 1);
  call.require_rank(cos, 1);
  call.require_shape(grad, x.rank, x.shape);
  call.require_shape(sin, cos.rank, cos.shape);
  const long long pairs = width(cos), most = width(x) / 2;
  if (pairs > most) call.fail("cos must be at most half as wide as x: %lld, got %lld", most, pairs);
  int64_t* shape = take<int64_t>(call.scratch, x.rank);
  for (int d = 0; d < x.rank; ++d) shape[d] = d == x.rank - 1 ? pairs : x.shape[d];
  call.broadcast(cos, x.rank, shape);
  const View outs[] = {output_if(call, "needs_cos", cos), output_if(call, "needs_sin", sin)};
  if (!cos.numel) return;
  if (!x.numel) {
    for (const View& out : outs)
      if (out.name) __builtin_memset(out.data, 0, out.numel * out.itemsize);
    return;
  }
  grad = grouped_by(cos, grad, call.scratch);
  x = grouped_by(cos, x, call.scratch);
  const int64_t rows = cos.numel / pairs, repeats = x.numel / width(x) / rows;
  parallel_for(rows, 4.0 * x.numel, [&](int64_t begin, int64_t end, Arena& scratch) {
    RowReader<float> grads(grad, begin * repeats, scratch), xs(x, begin * repeats, scratch);
    const RowWriter writers[] = {{outs[0], pairs, false, scratch}, {outs[1], pairs, false, scratch}};
    double* sums = take<double>(scratch, 2 * pairs);
    double *to_cos = outs[0].name ? sums : nullptr, *to_sin = outs[1].name ? sums + pairs : nullptr;
    float* rounded = take<float>(scratch, pairs);
    for (int64_t row = begin; row < end; ++row) {
      __builtin_memset(sums, 0, 2 * pairs * sizeof(double));
      for (int64_t i = 0; i < repeats; ++i) {
        const float *g = grads.next(), *v = xs.next();
        interleaved ? add_row<2>(g, v, pairs, 1, to_cos, to_sin) : add_row<1>(g, v, pairs, pairs, to_cos, to_sin);
      }
      for (int table = 0; table < 2; ++table) {
        if (!outs[table].name) continue;
        for (int64_t i = 0; i < pairs; ++i) rounded[i] = sums[table * pairs + i];
        writers[table].write(row * pairs, pairs, [=](int64_t i, auto lanes) KC_INLINE {
          return load(rounded + i, lanes);
        });
      }
    }
  });
}

}  // namespace

KC_KERNEL("rope_backward_tables", "grad, x, cos, sin, interleaved, needs_cos, needs_sin", rope_backward_tables);

}  // namespace kc
