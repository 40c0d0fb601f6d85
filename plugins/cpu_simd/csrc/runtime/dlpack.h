// The part of the DLPack 1.x binary interface through which tensors are read, so that libtorch need not be linked.
#pragma once

#include <cstdint>

namespace kc::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1, kCudaPinned = 3, kRocmPinned = 11;
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBoolean = 6 };

struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // strides are in elements
  uint64_t byte_offset;
};

// Returns 0, or sets a Python exception. The result borrows from the tensor.
using ReadTensor = int (*)(void* object, Tensor* out);

struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  ReadTensor read_tensor;
};

}  // namespace kc::dlpack
