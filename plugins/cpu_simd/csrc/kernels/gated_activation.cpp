#include "kernels/activations.h"
#include "kernels/panels.h"

namespace kc {
namespace {

constexpr double kWorkPerElement = 8;

template <class In, class Out>
void gate_rows(Activation activation, const View& gate, const View& up, Out* out, bool streaming) {
  const int64_t columns = width(gate);
  for_each_panel(gate, kWorkPerElement * gate.numel, [&](const Panel& panel, Arena& scratch) {
    RowReader<In> gates(panel.of(gate, scratch), panel.begin, scratch);
    RowReader<In> ups(panel.of(up, scratch), panel.begin, scratch);
    for (int64_t row = panel.begin; row < panel.end; ++row)
      apply_gate(activation, gates.next(), ups.next(), out + row * columns + panel.first, panel.count, streaming);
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
