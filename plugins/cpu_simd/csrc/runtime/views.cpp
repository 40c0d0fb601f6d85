// Questions about a view's shape, and the checks that kernels make of it.
#include <algorithm>
#include <cstring>
#include <string>

#include "runtime/api.h"
#include "simd/portable.h"

namespace kc {
namespace {

std::string describe(int rank, const int64_t* shape) {
  std::string text = "[";
  for (int d = 0; d < rank; ++d) text += (d ? ", " : "") + std::to_string(shape[d]);
  return text + "]";
}

}  // namespace

bool is_contiguous(const View& view) {
  int64_t expected = view.itemsize;
  for (int d = view.rank - 1; d >= 0 && view.numel; --d) {
    if (view.shape[d] != 1 && view.strides[d] != expected) return false;
    expected *= view.shape[d];
  }
  return true;
}

int64_t width(const View& view) { return view.rank ? view.shape[view.rank - 1] : 1; }

int64_t column_stride(const View& view) { return width(view) > 1 ? view.strides[view.rank - 1] : view.itemsize; }

double read_number(const char* element, DType dtype) {
  switch (dtype) {
    case kF32: return read_as<float>(element);
    case kBF16: return ((F32)(U32{read_as<uint16_t>(element)} << 16))[0];
    case kF16: return from_half_bits(U32{read_as<uint16_t>(element)})[0];
    case kF64: return read_as<double>(element);
    case kI8: return read_as<int8_t>(element);
    case kU8: return read_as<uint8_t>(element);
    case kI16: return read_as<int16_t>(element);
    case kI32: return read_as<int32_t>(element);
    case kI64: return static_cast<double>(read_as<int64_t>(element));
    case kBool: return *element != 0;
  }
  return 0;
}

void Call::require_rank(const View& view, int lowest, int highest) {
  if (view.rank < lowest) fail("%s must have at least %d dimensions, got %d", view.name, lowest, view.rank);
  if (view.rank > highest) fail("%s must have at most %d dimensions, got %d", view.name, highest, view.rank);
}

void Call::require_shape(const View& view, int rank, const int64_t* shape) {
  if (!std::equal(shape, shape + rank, view.shape, view.shape + view.rank))
    fail("%s must have shape %s, got %s", view.name, describe(rank, shape).c_str(),
         describe(view.rank, view.shape).c_str());
}

View Call::broadcast(const View& view, int rank, const int64_t* shape) {
  auto* sizes = static_cast<int64_t*>(scratch.take(2 * int64_t{rank}, sizeof(int64_t)));
  View result = view;
  result.rank = rank;
  result.shape = sizes;
  result.strides = sizes + rank;
  result.numel = std::count(shape, shape + rank, 0) == 0;
  bool fits = view.rank <= rank;
  for (int d = 0; fits && d < rank; ++d) {
    const int own = d - (rank - view.rank);
    const bool repeated = own < 0 || view.shape[own] == 1;
    fits = (repeated || view.shape[own] == shape[d]) && !__builtin_mul_overflow(result.numel, shape[d], &result.numel);
    sizes[d] = shape[d];
    sizes[rank + d] = repeated ? 0 : view.strides[own];
  }
  if (!fits)
    fail("%s must broadcast to %s, got %s", view.name, describe(rank, shape).c_str(),
         describe(view.rank, view.shape).c_str());
  return result;
}

}  // namespace kc
