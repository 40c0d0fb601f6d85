// The right-hand side of a product: a dense matrix or a quantized one, (outputs, inputs).
#pragma once

#include "kernels/kernel.h"

namespace kc {

struct Weight {
  const char* name;
  int64_t outputs, inputs;
  int bits;          // 8 or 4; 0 if dense
  const char* data;  // the elements, or the codes
  // Dense:
  DType dtype;
  int itemsize;
  int64_t output_stride, input_stride;  // in bytes
  // Quantized:
  const BF16* scales;
  int64_t group_size, groups;
};

namespace {
namespace matmul {

constexpr int kTile = 16;       // outputs whose codes are interleaved
constexpr int kWordBytes = 64;  // of codes: four bytes for each output of a tile

inline Weight dense_weight(const View& matrix, int output_axis) {
  Weight weight = {};
  weight.name = matrix.name;
  weight.outputs = matrix.shape[output_axis];
  weight.inputs = matrix.shape[1 - output_axis];
  weight.data = matrix.data;
  weight.dtype = matrix.dtype;
  weight.itemsize = matrix.itemsize;
  weight.output_stride = matrix.strides[output_axis];
  weight.input_stride = weight.inputs > 1 ? matrix.strides[1 - output_axis] : matrix.itemsize;
  return weight;
}

inline Weight read_dense_weight(Call& call, const char* name) {
  const View matrix = call.tensor(name, kFloats);
  call.require_rank(matrix, 2, 2);
  return dense_weight(matrix, 0);
}

// Layout 1 of docs/quantization.md.
inline Weight read_quantized_weight(Call& call, const char* name) {
  const QuantizedFields given = call.quantized(name);
  if (given.version != 1)
    call.fail("%s has layout version %lld, and this kernel reads version 1", name, (long long)given.version);
  if (given.bits != 8 && given.bits != 4) call.fail("%s.bits must be 8 or 4, got %lld", name, (long long)given.bits);
  if (given.group_size < 8 || given.group_size > 65536 || given.group_size % 8)
    call.fail("%s.group_size must be a multiple of 8, from 8 to 65536, got %lld", name, (long long)given.group_size);
  if (given.inputs >> 56) call.fail("%s has too many inputs: %lld", name, (long long)given.inputs);
  const int64_t tiles = ceil_div(given.outputs, kTile), groups = ceil_div(given.inputs, given.group_size);
  const int64_t codes_shape[] = {tiles, groups * (given.group_size * given.bits / 32), kTile, 4};
  const int64_t scales_shape[] = {tiles, groups, kTile};
  call.require_shape(given.codes, 4, codes_shape);
  call.require_shape(given.scales, 3, scales_shape);
  if (!is_contiguous(given.codes) || !is_contiguous(given.scales))
    call.fail("%s must have contiguous codes and scales", name);
  Weight weight = {};
  weight.name = name;
  weight.outputs = given.outputs;
  weight.inputs = given.inputs;
  weight.bits = static_cast<int>(given.bits);
  weight.data = given.codes.data;
  weight.scales = reinterpret_cast<const BF16*>(given.scales.data);
  weight.group_size = given.group_size;
  weight.groups = groups;
  return weight;
}

inline Weight read_weight(Call& call, const char* name) {
  return call.is_quantized(name) ? read_quantized_weight(call, name) : read_dense_weight(call, name);
}

// The shape of a layer's result, or of its input.
inline const int64_t* shape_with_width(Arena& arena, const View& like, int64_t columns) {
  int64_t* shape = take<int64_t>(arena, like.rank);
  for (int d = 0; d < like.rank; ++d) shape[d] = d + 1 < like.rank ? like.shape[d] : columns;
  return shape;
}

inline void require_weight_shape(Call& call, const Weight& weight, int64_t outputs, int64_t inputs) {
  if (weight.outputs != outputs || weight.inputs != inputs)
    call.fail("%s must have shape [%lld, %lld], got [%lld, %lld]", weight.name, (long long)outputs, (long long)inputs,
              (long long)weight.outputs, (long long)weight.inputs);
}

}  // namespace matmul
}  // namespace
}  // namespace kc
