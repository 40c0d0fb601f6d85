#include <cstdlib>
#include <new>

#include "runtime/api.h"

namespace kc {
namespace {
constexpr size_t kLine = 64;
}

Arena::Arena() : used_(0), blocks_(nullptr) {}

Arena::~Arena() {
  while (blocks_) {
    void* next = *static_cast<void**>(blocks_);
    std::free(blocks_);
    blocks_ = next;
  }
}

void* Arena::take(int64_t count, size_t itemsize) {
  int64_t bytes;
  if (count < 0 || __builtin_mul_overflow(count, itemsize, &bytes)) throw std::bad_alloc();
  const size_t size = (static_cast<size_t>(bytes) + kLine - 1) / kLine * kLine;
  if (size <= sizeof small_ - used_) {
    used_ += size;
    return small_ + used_ - size;
  }
  // A block starts with the link to the one before it; its memory starts at the next cache line.
  char* block = static_cast<char*>(std::malloc(size + kLine));
  if (!block) throw std::bad_alloc();
  *reinterpret_cast<void**>(block) = blocks_;
  blocks_ = block;
  return block + (kLine - reinterpret_cast<uintptr_t>(block) % kLine);
}

}  // namespace kc
