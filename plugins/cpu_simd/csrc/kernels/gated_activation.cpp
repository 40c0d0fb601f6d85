#include "kernels/activations.h"
#include "kernels/rows.h"

namespace kc {
namespace {

constexpr double kWorkPerElement = 4;
// Rows are cut into panels of this many columns, so that threads can share a long row and copies of it stay small.
constexpr int64_t kPanel = 4096;

View as_one_row(const View& view, Arena& scratch) {
  int64_t* sizes = take<int64_t>(scratch, 2);
  sizes[0] = view.numel;
  sizes[1] = view.itemsize;
  return {view.name, view.data, view.dtype, view.itemsize, 1, view.numel, sizes, sizes + 1};
}

View panel_of(const View& view, int64_t first, int64_t count, Arena& scratch) {
  int64_t* shape = take<int64_t>(scratch, view.rank);
  for (int d = 0; d < view.rank; ++d) shape[d] = d == view.rank - 1 ? count : view.shape[d];
  View panel = view;
  panel.data += first * column_stride(view);
  panel.numel = view.numel / width(view) * count;
  panel.shape = shape;
  return panel;
}

template <class In, class Out>
void gate_rows(Activation activation, const View& gate, const View& up, Out* out) {
  const int64_t columns = width(gate), rows = gate.numel / columns, panels = ceil_div(columns, kPanel);
  const int64_t panel_width = ceil_div(ceil_div(columns, panels), 16) * 16;  // equal panels balance the threads
  parallel_for(panels * rows, kWorkPerElement * gate.numel, [&](int64_t task, int64_t end, Arena&) {
    while (task < end) {
      Arena scratch;
      const int64_t first = task / rows * panel_width, count = smaller(panel_width, columns - first);
      int64_t row = task % rows;
      RowReader<In> gates(panel_of(gate, first, count, scratch), row, scratch);
      RowReader<In> ups(panel_of(up, first, count, scratch), row, scratch);
      for (; row < rows && task < end; ++row, ++task)
        apply_gate(activation, gates.next(), ups.next(), out + row * columns + first, count);
    }
  });
}

void gated_activation(Call& call) {
  View gate = call.tensor("gate", kFloats), up = call.tensor("up", kFloats);
  const Activation activation = read_activation(call);
  call.require_shape(up, gate.rank, gate.shape);
  const View out = call.output_like(gate);
  if (!gate.numel) return;
  if (is_contiguous(gate) && is_contiguous(up)) {
    gate = as_one_row(gate, call.scratch);
    up = as_one_row(up, call.scratch);
  }
  with_float_type(gate.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto in) { gate_rows<decltype(in)>(activation, gate, up, reinterpret_cast<T*>(out.data)); };
    with_row_type<T>(run, gate, up);
  });
}

}  // namespace

KC_KERNEL("gated_activation", "gate, up, activation='silu'", gated_activation);

}  // namespace kc
