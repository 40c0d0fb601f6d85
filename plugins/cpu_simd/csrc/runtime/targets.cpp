#include "runtime/targets.h"

#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kc {

Target find_target(const std::string& name) {
#ifdef __x86_64__
  // __builtin_cpu_supports checks that the OS saves the wide registers. Not every compiler lets it ask about F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  const bool dot = true;  // every Arm Mac has it
#elif defined(__aarch64__)
  const bool dot = false;
#endif
  const Target targets[] = {
      {"portable", "portable", "", true},
#ifdef __x86_64__
      {"avx2", "avx2", "avx2 fma3 f16c", avx2},
      {"avx512", "avx512", "avx2 fma3 f16c avx512_f avx512_bw avx512_dq avx512_vl", avx512},
      {"avx512_vnni", "avx512", "avx2 fma3 f16c avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni", vnni},
#elif defined(__aarch64__)
      {"neon", "neon", "neon dot", dot},
#endif
  };
  for (const Target& target : targets)
    if (name == target.name) return target;
  throw std::logic_error("targets.cpp has no row for " + name);
}

}  // namespace kc
