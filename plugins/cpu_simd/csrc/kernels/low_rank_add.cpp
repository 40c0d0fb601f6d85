// targets: avx2 avx512 neon
#include "kernels/projection.h"

namespace kc {
namespace {
namespace matmul {

void low_rank_add(Call& call) {
  const View x = call.tensor("x", kFloats);
  call.tensor("down_weight", kFloats);
  call.tensor("up_weight", kFloats);
  const Projection down(call, x, "down_weight", nullptr);
  View narrow = x;  // only its shape is read
  narrow.shape = down.shape_for(x, call.scratch);
  Projection up(call, narrow, "up_weight", nullptr);
  const float scale = call.number("scale");
  up.start_from_residual(call, x);
  if (!up.out.numel) return;

  const int64_t rank = down.weight.outputs, rows = up.out.numel / up.weight.outputs;
  const int64_t step = rows_per_pass(rows, width(x) + rank);
  const Input wide(call.scratch, step, false, down.weight), inner(call.scratch, step, false, up.weight);
  const Rows<float> products = take_rows<float>(call.scratch, step, rank);
  for (int64_t done = 0; done < rows; done += step) {
    const int64_t count = smaller(step, rows - done);
    Source(x).fill({done, done + count}, wide);
    parallel_for(count, product_work(down.weight, count), [&](int64_t begin, int64_t end, Arena&) {
      multiply(down.weight, wide, {begin, end}, {0, rank}, products.from(begin));
      for (int64_t row = begin; row < end; ++row) inner.set_row(row, products[row]);
    });
    parallel_multiply(up.weight, inner, count, [&](int64_t row, int64_t first, int64_t length, const float* sums) {
      up.add_to_output(done + row, first, length, sums, scale);
    });
  }
}

}  // namespace matmul
}  // namespace

KC_KERNEL("low_rank_add", "x, down_weight, up_weight, residual, scale=1.0", matmul::low_rank_add);

}  // namespace kc
