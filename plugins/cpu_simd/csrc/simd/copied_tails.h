// Partial loads and stores for instruction sets that cannot mask them by the byte.
#pragma once

namespace kc {
namespace {

// Copies fewer than 32 bytes, in moves of fixed size: a call to memcpy would spill every vector register.
inline void copy_short(void* target, const void* source, int bytes) {
  int done = 0;
#pragma GCC unroll 5
  for (int size = 16; size > 0; size /= 2) {
    if (!(bytes & size)) continue;
    __builtin_memcpy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done, size);
    done += size;
  }
}

// The first `bytes` bytes of a vector, fewer than all of them. The rest read as zero and are not touched in memory.
template <class Vector>
inline Vector read_first(const void* source, int bytes) {
  char buffer[32] = {};
  copy_short(buffer, source, bytes);
  return read_as<Vector>(buffer);
}

template <class Vector>
inline void write_first(void* target, Vector value, int bytes) {
  char buffer[32] = {};
  write_as(buffer, value);
  copy_short(target, buffer, bytes);
}

}  // namespace
}  // namespace kc
