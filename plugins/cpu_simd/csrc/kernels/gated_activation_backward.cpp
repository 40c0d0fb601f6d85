// Returns the gradients that are needed, of the gate and of `up`.
#include "kernels/activations.h"
#include "kernels/panels.h"
#include "kernels/row_writer.h"

namespace kc {
namespace {

constexpr double kWorkPerElement = 12;

// Each activation is x * share(x).
struct Share {
  F32 value, slope;
};

// grad * activation(gate) and grad * activation'(gate), in whole vectors.
KC_INTERLEAVED void differentiate(Activation activation, const float* grad, const float* gate, int64_t count,
                                  float* values, float* slopes) {
  const auto loop = [=](auto share_of) KC_INLINE {
    const auto step = [=](int64_t i, auto lanes) KC_INLINE {
      const F32 x = load(gate + i, lanes), g = load(grad + i, lanes);
      const Share share = share_of(x);
      return Share{x * share.value * g, mul_add(x, share.slope, share.value) * g};
    };
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      const Share a = step(i, Full{}), b = step(i + kLanes, Full{});
      store_two(values + i, a.value, b.value, false);
      store_two(slopes + i, a.slope, b.slope, false);
    }
    for_each_vector(count - i, [=](int64_t j, auto lanes) KC_INLINE {
      const Share a = step(i + j, lanes);
      store(values + i + j, a.value);
      store(slopes + i + j, a.slope);
    });
  };
  if (activation == Activation::kGelu)
    return loop([](F32 x) KC_INLINE { return Share{normal_cdf(x), quick_exp(x * x * -0.5f) * 0.39894228f}; });
  if (activation == Activation::kSilu)
    return loop([](F32 x) KC_INLINE {
      const F32 s = over_one_plus_exp(splat(1.f), -x);
      return Share{s, s * (1.f - s)};
    });
  loop([](F32 x) KC_INLINE {
    constexpr float kSlope = 1.59576912f, kCubic = kSlope * 0.044715f;  // 2 sqrt(2 / pi)
    const F32 square = min_of(splat(1e4f), x * x);                      // the share is 0 or 1 long before
    const F32 s = over_one_plus_exp(splat(1.f), x * polynomial(square, -kSlope, -kCubic));
    return Share{s, s * (1.f - s) * polynomial(square, kSlope, 3 * kCubic)};
  });
}

// A contiguous view, as one row.
View flattened(View view, Arena& scratch) {
  int64_t* axis = take<int64_t>(scratch, 2);
  axis[0] = view.numel;
  axis[1] = view.itemsize;
  view.rank = 1;
  view.shape = axis;
  view.strides = axis + 1;
  return view;
}

void gated_activation_backward(Call& call) {
  View grad = call.tensor("grad", kFloats), gate = call.tensor("gate", kFloats), up = call.tensor("up", kFloats);
  const Activation activation = read_activation(call);
  call.require_shape(grad, gate.rank, gate.shape);
  call.require_shape(up, gate.rank, gate.shape);
  const View grad_gate = output_if(call, "needs_gate", gate), grad_up = output_if(call, "needs_up", up);
  if (!gate.numel) return;
  if (is_contiguous(grad) && is_contiguous(gate) && is_contiguous(up))
    grad = flattened(grad, call.scratch), gate = flattened(gate, call.scratch), up = flattened(up, call.scratch);
  const bool streaming = should_stream(gate, 5);
  const int64_t columns = width(gate);
  for_each_panel(gate, kWorkPerElement * gate.numel, [&](const Panel& panel, Arena& scratch) {
    constexpr int64_t kPiece = 256;  // short enough for arithmetic and memory traffic to overlap
    RowReader<float> grads(panel.of(grad, scratch), panel.begin, scratch);
    RowReader<float> gates(panel.of(gate, scratch), panel.begin, scratch);
    RowReader<float> ups(panel.of(up, scratch), panel.begin, scratch);
    const RowWriter to_gate(grad_gate, kPiece, streaming, scratch), to_up(grad_up, kPiece, streaming, scratch);
    alignas(64) float values[kPiece], slopes[kPiece];
    for (int64_t row = panel.begin; row < panel.end; ++row) {
      const float *g = grads.next(), *x = gates.next(), *u = grad_gate.name ? ups.next() : nullptr;
      for (int64_t done = 0; done < panel.count; done += kPiece) {
        const int64_t first = row * columns + panel.first + done, count = smaller(kPiece, panel.count - done);
        differentiate(activation, g + done, x + done, count, values, slopes);
        if (grad_up.name) to_up.write(first, count, [&](int64_t i, auto) KC_INLINE { return load(values + i); });
        if (grad_gate.name)
          to_gate.write(first, count, [&](int64_t i, auto lanes) KC_INLINE {
            return load(slopes + i) * load(u + done + i, lanes);
          });
      }
    }
  });
}

}  // namespace

KC_KERNEL("gated_activation_backward", "grad, gate, up, activation, needs_gate, needs_up", gated_activation_backward);

}  // namespace kc
