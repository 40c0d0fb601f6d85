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
  report("erf", [](kc::F32 x) { return kc::erf(x); }, std::erf);
  report("tanh", [](kc::F32 x) { return kc::tanh(x); }, std::tanh);
  report("erfc", [](kc::F32 x) { return kc::erfc(x); }, std::erfc);
}
