// The size of the CPU's last cache, which decides whether an output is worth keeping there.
#include <cstdio>

#include "runtime/api.h"

namespace kc {
namespace {

// Zero if unknown. sysconf is no use: on AMD CPUs it adds up caches that no one core can reach.
double last_cache_bytes() {
  double largest = 0;
  for (int index = 0;; ++index) {
    char path[64];
    std::snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
    FILE* file = std::fopen(path, "re");
    if (!file) return largest;
    unsigned kilobytes;
    if (std::fscanf(file, "%u", &kilobytes) == 1 && 1024. * kilobytes > largest) largest = 1024. * kilobytes;
    std::fclose(file);
  }
}

const double kLastCache = last_cache_bytes();

}  // namespace

bool exceeds_caches(double bytes) { return kLastCache > 0 && bytes > 1.5 * kLastCache; }

}  // namespace kc
