// targets: avx2 avx512_vnni neon
//
// A scale and a zero per row of a and per column of b. These come out of the sum over k:
//   sum (a - za)(b - zb) = sum ab - za sum b - zb sum (a - za)
// so the inner loop multiplies the matrices as they are, exactly if a is int8, and the rest is done in double.
#include "kernels/matmul/exact.h"
#include "kernels/rows.h"

namespace kc {
namespace {

using namespace matmul;

// A scale or a zero for each row of a, or for each column of b.
struct Parameter {
  View view;
  int axis;
  double absent;

  double operator[](int64_t i) const {
    if (!view.name) return absent;
    const char* element = view.data + i * view.strides[axis];
    return view.dtype == kF32 ? read_as<float>(element) : read_number(element, view.dtype);
  }
};

Parameter read_parameter(Call& call, const char* name, const View& matrix, int axis, double absent) {
  const View view = call.optional_tensor(name, kFloats | kF64 | kIntegers);
  if (!view.name) return {view, axis, absent};
  const int64_t shape[] = {axis == 0 ? matrix.shape[0] : 1, axis == 1 ? matrix.shape[1] : 1};
  return {call.broadcast(view, 2, shape), axis, absent};
}

struct Problem {
  View a;
  Weight b;
  Parameter a_scale, a_zero, b_scale, b_zero;
  double *column_scales, *column_zeros;
  double* column_sums;   // of b, where za is still to be taken out; otherwise zeros
  double* centred_sums;  // of each row of a - za
  float* out;
};

// The op as defined. Taking an infinity out of the sum would change which results are NaN.
__attribute__((cold)) double by_definition(const Problem& p, int64_t row, int64_t column) {
  const double zero = p.a_zero[row], scale = p.a_scale[row];
  const char* a = p.a.data + row * p.a.strides[0];
  const auto* b = reinterpret_cast<const int8_t*>(p.b.data + column * p.b.output_stride);
  double total = 0;
  for (int64_t k = 0; k < p.b.inputs && total == total; ++k)
    total += (read_number(a + k * p.a.strides[1], p.a.dtype) - zero) * scale *
             ((b[k * p.b.input_stride] - p.column_zeros[column]) * p.column_scales[column]);
  return total;
}

template <class Sum>
void finish(const Problem& p, int64_t row, int64_t first, int64_t count, const Sum* sums) {
  const double zero = p.a_zero[row], scale = p.a_scale[row], centred_sum = p.centred_sums[row];
  const double *scales = p.column_scales + first, *zeros = p.column_zeros + first, *totals = p.column_sums + first;
  float* __restrict out = p.out + row * p.b.outputs + first;
  int32_t special = 0;
  for (int64_t n = 0; n < count; ++n) {
    out[n] = static_cast<float>((sums[n] - zero * totals[n] - zeros[n] * centred_sum) * (scale * scales[n]));
    special |= out[n] * 0 != 0;
  }
  for (int64_t n = 0; special && n < count; ++n)
    if (!__builtin_isfinite(out[n])) out[n] = static_cast<float>(by_definition(p, row, first + n));
}

void multiply_integers(const Problem& p, Arena& arena) {
  const int64_t rows = p.a.shape[0], depth = p.b.inputs, step = rows_per_pass(rows, depth);
  const ExactInput input(arena, step, p.b);
  if (p.a_zero.view.name) {
    const int8_t one = 1;
    input.set_row(0, &one, 0);
    parallel_exact(p.b, input, 1, [&](int64_t, int64_t first, int64_t count, const double* sums) {
      __builtin_memcpy(p.column_sums + first, sums, count * sizeof(double));
    });
  }
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    parallel_for(count, 1.0 * count * depth, [&](int64_t begin, int64_t end, Arena&) {
      for (int64_t row = done + begin; row < done + end; ++row) {
        const auto* levels = reinterpret_cast<const int8_t*>(p.a.data + row * p.a.strides[0]);
        p.centred_sums[row] = input.set_row(row - done, levels, p.a.strides[1]) - depth * p.a_zero[row];
      }
    });
    parallel_exact(p.b, input, count, [&](int64_t row, int64_t first, int64_t length, const double* sums) {
      finish(p, done + row, first, length, sums);
    });
  }
}

void multiply_floats(const Problem& p, Arena& arena) {
  const int64_t rows = p.a.shape[0], depth = p.b.inputs, step = rows_per_pass(rows, depth);
  const Input input(arena, step, false, p.b);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    parallel_for(count, 4.0 * count * depth, [&](int64_t begin, int64_t end, Arena& scratch) {
      RowReader<float> reader(p.a, done + begin, scratch);
      float* centred = take<float>(scratch, depth);
      for (int64_t row = done + begin; row < done + end; ++row) {
        const float* values = reader.next();
        const auto zero = static_cast<float>(p.a_zero[row]);
        p.centred_sums[row] = sum_over(depth, [=](int64_t k, auto lanes) KC_INLINE {
          store(centred + k, load(values + k, lanes) - zero, lanes);
          return load(centred + k, lanes);
        });
        input.set_row(row - done, centred);
      }
    });
    parallel_multiply(p.b, input, count, [&](int64_t row, int64_t first, int64_t length, float* sums) {
      finish(p, done + row, first, length, sums);
    });
  }
}

void quantized_matmul(Call& call) {
  Problem p;
  p.a = call.tensor("a", kI8 | kFloats);
  const View b = call.tensor("b", kI8);
  call.require_rank(p.a, 2, 2);
  call.require_rank(b, 2, 2);
  const int64_t rows = p.a.shape[0], columns = b.shape[1];
  const int64_t b_shape[] = {p.a.shape[1], columns}, out_shape[] = {rows, columns};
  call.require_shape(b, 2, b_shape);
  p.b = dense_weight(b, 1);
  p.a_scale = read_parameter(call, "a_scale", p.a, 0, 1);
  p.a_zero = read_parameter(call, "a_zero", p.a, 0, 0);
  p.b_scale = read_parameter(call, "b_scale", b, 1, 1);
  p.b_zero = read_parameter(call, "b_zero", b, 1, 0);
  const View out = call.output(kF32, 2, out_shape);
  if (!out.numel) return;
  p.out = reinterpret_cast<float*>(out.data);
  if (!p.b.inputs) return static_cast<void>(__builtin_memset(p.out, 0, out.numel * sizeof(float)));
  p.centred_sums = take<double>(call.scratch, rows);
  p.column_scales = take<double>(call.scratch, 3 * columns);
  p.column_zeros = p.column_scales + columns;
  p.column_sums = p.column_zeros + columns;
  __builtin_memset(p.column_zeros, 0, 2 * columns * sizeof(double));
  for (int64_t n = 0; n < columns; ++n) p.column_scales[n] = p.b_scale[n];
  for (int64_t n = 0; p.b_zero.view.name && n < columns; ++n) p.column_zeros[n] = p.b_zero[n];
  (p.a.dtype == kI8 ? multiply_integers : multiply_floats)(p, call.scratch);
}

}  // namespace

KC_KERNEL("quantized_matmul", "a, b, *, a_scale=None, a_zero=None, b_scale=None, b_zero=None", quantized_matmul);

}  // namespace kc
