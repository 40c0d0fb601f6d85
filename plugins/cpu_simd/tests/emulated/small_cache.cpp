// Stands in for runtime/caches.cpp, so that cases small enough to emulate reach the streamed stores too.
#include "runtime/api.h"

namespace kc {

bool exceeds_caches(double bytes) { return bytes > 4096; }

}  // namespace kc
