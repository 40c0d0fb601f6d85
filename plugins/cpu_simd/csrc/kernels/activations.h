// The activations of gated MLPs, for the kernels that contain one.
#pragma once

#include "kernels/kernel.h"
#include "simd/math.h"

namespace kc {
namespace {

enum class Activation { kSilu, kGelu, kGeluTanh };

inline Activation read_activation(Call& call) {
  return static_cast<Activation>(call.choice("activation", {"silu", "gelu", "gelu_tanh"}));
}

// out = activation(gate) * up, for `count` elements.
template <class In, class Out>
void apply_gate(Activation activation, const In* gate, const In* up, Out* out, int64_t count) {
  const auto loop = [=](auto function) KC_INLINE {
    for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE {
      store(out + i, function(load(gate + i, lanes)) * load(up + i, lanes), lanes);
    });
  };
  // Both GELUs are written so that nothing cancels for negative x: (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
  switch (activation) {
    case Activation::kSilu:
      return loop([](F32 x) KC_INLINE { return x / (1.f + exp(-x)); });
    case Activation::kGelu:
      return loop([](F32 x) KC_INLINE { return 0.5f * x * erfc(x * -0.707106781f); });
    case Activation::kGeluTanh:
      return loop([](F32 x) KC_INLINE {
        constexpr float kSlope = -1.59576912f;  // -2 sqrt(2 / pi)
        return x / (1.f + exp(x * polynomial(x * x, kSlope, kSlope * 0.044715f)));
      });
  }
}

}  // namespace
}  // namespace kc
