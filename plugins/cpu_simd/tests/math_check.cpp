// Prints the worst relative error of each function in simd/math.h, or "inf" for a wrong limit or a lost NaN.
#include <cmath>
#include <cstdio>
#include <initializer_list>

#include "simd/math.h"

template <class Function>
void report(const char* name, Function function, double (*exact)(double)) {
  double worst = 0;
  const auto check = [&](float x) {
    const float got = function(kc::splat(x))[kc::kLanes - 1];
    const double want = exact(x);
    if (got == static_cast<float>(want) || (std::isnan(got) && std::isnan(want))) return;
    if (std::fabs(got - want) < 3e-38) return;
    const double error = std::fabs(got / want - 1);
    worst = std::isnan(error) ? INFINITY : std::fmax(worst, error);
  };
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += 4099) {
    const uint32_t word = bits;
    check(kc::read_as<float>(&word));
  }
  for (float x : {INFINITY, -INFINITY, NAN, 0.f, 88.72f, 88.73f, 1e30f}) check(x);
  std::printf("%s %g\n", name, worst);
}

int main() {
  report("exp", [](kc::F32 x) { return kc::exp(x); }, std::exp);
  report("tanh", [](kc::F32 x) { return kc::tanh(x); }, std::tanh);
  // These two as a share of the error that they allow themselves.
  double quick = 0, normal = 0;
  for (float x = -86; x < 88; x += 0.000731f) {
    const double relative = kc::quick_exp(kc::splat(x))[0] / std::exp(double{x}) - 1;
    const double absolute = kc::normal_cdf(kc::splat(x / 6))[0] - std::erfc(-double{x / 6} / std::sqrt(2.0)) / 2;
    quick = std::isnan(relative) ? INFINITY : std::fmax(quick, std::fabs(relative) / (3e-7 + 6e-8 * std::fabs(x)));
    normal = std::isnan(absolute) ? INFINITY : std::fmax(normal, std::fabs(absolute) / 3e-7);
  }
  std::printf("quick_exp %g\nnormal_cdf %g\n", quick, normal);
}
