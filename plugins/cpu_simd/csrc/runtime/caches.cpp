// The size of the CPU's last cache, which decides whether an output is worth keeping there.
#include <algorithm>
#include <fstream>
#include <string>

#include "runtime/api.h"

namespace kc {
namespace {

// Zero if unknown. sysconf is no use: on AMD CPUs it adds up caches that no one core can reach.
double last_cache_bytes() {
  double largest = 0;
  for (int index = 0;; ++index) {
    double kilobytes;
    if (!(std::ifstream("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) + "/size") >> kilobytes))
      return largest;
    largest = std::max(largest, 1024 * kilobytes);
  }
}

const double kLastCache = last_cache_bytes();

}  // namespace

bool exceeds_caches(double bytes) { return kLastCache > 0 && bytes > 1.5 * kLastCache; }

}  // namespace kc
