#include "kernels/activations.h"
#include "kernels/rows.h"

namespace kc {
namespace {

constexpr double kWorkPerElement = 8;
// Rows are cut into panels of this many columns, so that threads can share a long row and copies of it stay small.
constexpr int64_t kPanel = 4096;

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
void gate_rows(Activation activation, const View& gate, const View& up, Out* out, bool streaming) {
  const int64_t columns = width(gate), rows = gate.numel / columns, panels = ceil_div(columns, kPanel);
  const int64_t panel_width = ceil_div(ceil_div(columns, panels), 32) * 32;  // equal panels balance the threads
  parallel_for(panels * rows, kWorkPerElement * gate.numel, [&](int64_t task, int64_t end, Arena&) {
    while (task < end) {
      Arena scratch;
      const int64_t first = task / rows * panel_width, count = smaller(panel_width, columns - first);
      int64_t row = task % rows;
      RowReader<In> gates(panel_of(gate, first, count, scratch), row, scratch);
      RowReader<In> ups(panel_of(up, first, count, scratch), row, scratch);
      for (; row < rows && task < end; ++row, ++task)
        apply_gate(activation, gates.next(), ups.next(), out + row * columns + first, count, streaming);
    }
  });
}

template <class T>
void gate_contiguous(Activation activation, const T* gate, const T* up, T* out, int64_t count, bool streaming) {
  constexpr int64_t kLine = 32;  // elements: threads share no cache line
  parallel_for(ceil_div(count, kLine), kWorkPerElement * count, [&](int64_t begin, int64_t end, Arena&) {
    const int64_t first = begin * kLine;
    apply_gate(activation, gate + first, up + first, out + first, smaller(count, end * kLine) - first, streaming);
  });
}

void gated_activation(Call& call) {
  const View gate = call.tensor("gate", kFloats), up = call.tensor("up", kFloats);
  const Activation activation = read_activation(call);
  call.require_shape(up, gate.rank, gate.shape);
  const View out = call.output_like(gate);
  if (!gate.numel) return;
  const bool streaming = should_stream(out, 3);
  with_float_type(gate.dtype, [&](auto element) {
    using T = decltype(element);
    T* target = reinterpret_cast<T*>(out.data);
    if (gate.dtype == up.dtype && is_contiguous(gate) && is_contiguous(up))
      return gate_contiguous(activation, reinterpret_cast<const T*>(gate.data), reinterpret_cast<const T*>(up.data),
                             target, gate.numel, streaming);
    const auto run = [&](auto in) { gate_rows<decltype(in)>(activation, gate, up, target, streaming); };
    with_row_type<T>(run, gate, up);
  });
}

}  // namespace

KC_KERNEL("gated_activation", "gate, up, activation='silu'", gated_activation);

}  // namespace kc
