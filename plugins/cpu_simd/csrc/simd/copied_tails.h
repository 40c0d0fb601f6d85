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

// Fewer than 8 bytes as the low ones of a word, from two reads that may overlap.
inline uint64_t read_short(const char* source, int bytes) {
  const auto both_ends = [=](auto part) {
    using Part = decltype(part);
    const int skipped = bytes - sizeof(Part);
    return read_as<Part>(source) | uint64_t{read_as<Part>(source + skipped)} << 8 * skipped;
  };
  return bytes >= 4 ? both_ends(uint32_t{}) : bytes >= 2 ? both_ends(uint16_t{}) : bytes ? both_ends(uint8_t{}) : 0;
}

// The first `bytes` bytes of a vector, fewer than all of them. The rest read as zero and are not touched in memory.
// Inlined, their branches would be most of a kernel's code, and of the time it takes to compile.
template <class Vector>
__attribute__((noinline)) Vector read_first(const void* source, int bytes) {
  // Put together in registers: a load of several recent stores would wait until they reach the cache.
  typedef uint64_t Words __attribute__((vector_size(KC_VECTOR_BYTES)));
  const char* first = static_cast<const char*>(source);
  const uint64_t last = read_short(first + (bytes & ~7), bytes & 7);
  Words words = {};
#pragma GCC unroll 4
  for (int i = 0; i < int{sizeof(Vector) / 8}; ++i) {
    words[i] = i < bytes / 8 ? read_as<uint64_t>(first + 8 * i) : last;
    if (i == bytes / 8) break;
  }
  return read_as<Vector>(&words);
}

template <class Vector>
__attribute__((noinline)) void write_first(void* target, Vector value, int bytes) {
  char buffer[32] = {};
  write_as(buffer, value);
  copy_short(target, buffer, bytes);
}

}  // namespace
}  // namespace kc
