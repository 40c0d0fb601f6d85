// The activations of gated MLPs, for the kernels that contain one.
#pragma once

#include "kernels/kernel.h"
#include "simd/math.h"

namespace kc {
namespace {

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

inline Activation read_activation(Call& call) {
  return static_cast<Activation>(call.choice("activation", {"silu", "gelu", "gelu_tanh"}));
}

inline Activation read_activation_or_relu(Call& call) {
  return static_cast<Activation>(call.choice("activation", {"silu", "gelu", "gelu_tanh", "relu"}));
}

// x / (1 + exp(u))
KC_INLINE inline F32 over_one_plus_exp(F32 x, F32 u) { return x / (1.f + quick_exp(min_of(splat(89.f), u))); }

// out = activation(gate) * up, for `count` elements.
template <class In, class Out>
KC_INTERLEAVED void apply_gate(Activation activation, const In* gate, const In* up, Out* out, int64_t count,
                               bool streaming = false) {
  const auto loop = [=](auto function) KC_INLINE {
    write_row(out, count, streaming, [=](int64_t i, auto lanes) KC_INLINE {
      return function(load(gate + i, lanes)) * load(up + i, lanes);
    });
  };
  // Both GELUs are written so that nothing cancels for negative x: (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
  switch (activation) {
    case Activation::kSilu:
      return loop([](F32 x) KC_INLINE { return over_one_plus_exp(x, -x); });
    case Activation::kGelu:
      return loop([](F32 x) KC_INLINE { return x * normal_cdf(x); });
    case Activation::kGeluTanh:
      return loop([](F32 x) KC_INLINE {
        constexpr float kSlope = -1.59576912f;  // -2 sqrt(2 / pi)
        return over_one_plus_exp(x, x * polynomial(x * x, kSlope, kSlope * 0.044715f));
      });
    case Activation::kRelu:
      return loop([](F32 x) KC_INLINE { return max_of(splat(0.f), x); });
  }
}

}  // namespace
}  // namespace kc
