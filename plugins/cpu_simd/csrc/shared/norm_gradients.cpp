// With n a normalized row, r the factor that made it so, and h = grad * gains, the row's gradient is
// r (h - n mean(h n) - mean(h)). The last term is there only if the norm centres.
#include "kernels/norm_gradients.h"

#include "kernels/centred.h"
#include "kernels/rms.h"

namespace kc {
namespace {

// A sum over rows. Each block of rows has its own, and those are added in order, whatever the number of threads.
class ColumnSums {
 public:
  ColumnSums(const View& out, int64_t blocks, Arena& scratch)
      : out_(out), blocks_(blocks), pitch_(ceil_div(out.numel, 16) * 16) {
    if (out.name) sums_ = take<float>(scratch, blocks * pitch_);
  }

  // The block's sums, set to zero, in whole vectors; null if they are not wanted.
  float* start(int64_t block) const {
    return sums_ ? static_cast<float*>(__builtin_memset(sums_ + block * pitch_, 0, pitch_ * sizeof(float))) : nullptr;
  }

  void finish() const {
    constexpr int64_t kPiece = 256;
    parallel_for(ceil_div(out_.numel, kPiece), 1.0 * blocks_ * pitch_, [&](int64_t begin, int64_t end, Arena& scratch) {
      const RowWriter writer(out_, kPiece, false, scratch);
      for (int64_t first = begin * kPiece; first < smaller(end * kPiece, out_.numel); first += kPiece) {
        const int64_t count = smaller(kPiece, out_.numel - first);
        double totals[kPiece] = {};
        float rounded[kPiece];
        for (int64_t block = 0; block < blocks_; ++block)
          for (int64_t i = 0; i < count; ++i) totals[i] += sums_[block * pitch_ + first + i];
        for (int64_t i = 0; i < kPiece; ++i) rounded[i] = totals[i];
        writer.write(first, count, [&](int64_t i, auto) KC_INLINE { return load(rounded + i); });
      }
    });
  }

 private:
  View out_;
  int64_t blocks_, pitch_;
  float* sums_ = nullptr;
};

// a + b, as rounded to `dtype`.
void add_rounded(const float* a, const float* b, DType dtype, float* sum, int64_t count) {
  with_float_type(dtype, [=](auto element) {
    for_each_vector(count, [=](int64_t i, auto lanes) KC_INLINE {
      decltype(element) rounded[kLanes];
      store(rounded, load(a + i, lanes) + load(b + i, lanes));
      store(sum + i, load(rounded), lanes);
    });
  });
}

struct Row {
  int64_t columns;
  const float *grad, *gains, *normed;

  void add_to(float* weight_sums, float* bias_sums) const {
    for_each_vector(columns, [=, *this](int64_t i, auto lanes) KC_INLINE {
      const F32 g = load(grad + i, lanes);
      if (weight_sums) store(weight_sums + i, mul_add(g, load(normed + i, lanes), load(weight_sums + i)));
      if (bias_sums) store(bias_sums + i, load(bias_sums + i) + g);
    });
  }

  // `passing`, which may be null, is added.
  void write(const RowWriter& writer, int64_t row, bool centred, float factor, const float* passing,
             const float* upcoming) const {
    const auto h = [*this](int64_t i, auto lanes) KC_INLINE { return load(grad + i, lanes) * load(gains + i, lanes); };
    const auto along = [=, *this](int64_t i, auto lanes) KC_INLINE { return h(i, lanes) * load(normed + i, lanes); };
    const float slope = -sum_over(columns, along) / columns, mean = centred ? sum_over(columns, h) / columns : 0;
    writer.write(row * columns, columns, [=, *this](int64_t i, auto lanes) KC_INLINE {
      prefetch(upcoming, i);
      const F32 v = mul_add(load(normed + i, lanes), splat(slope), h(i, lanes) - mean) * factor;
      return passing ? v + load(passing + i, lanes) : v;
    });
  }
};

}  // namespace

void KC_TARGET::norm_gradients(const NormBackward& job, Arena& scratch) {
  const int64_t columns = width(job.x);
  if (!columns) return;
  const int64_t rows = job.x.numel / columns;
  const bool sums = job.grad_weight.name || job.grad_bias.name, normalizes = job.grad_x.name || job.grad_weight.name;
  const int64_t block_rows = sums ? max_of<int64_t>(8, ceil_div(rows, 128)) : 1, blocks = ceil_div(rows, block_rows);
  const ColumnSums weight_sums(job.grad_weight, blocks, scratch), bias_sums(job.grad_bias, blocks, scratch);
  const float* ones = vector_or({}, 1, columns, scratch);
  const float* gains = job.weight.name ? float_vector(job.weight, job.offset, scratch) : ones;
  const RmsNorm rms(columns, job.eps);
  const LayerNorm layer{columns, ones, job.centred ? vector_or({}, 0, columns, scratch) : nullptr, job.eps, false};
  const bool adds = job.residual.name, streaming = should_stream(job.x, adds ? 5 : 3);

  parallel_for(blocks, 4.0 * job.x.numel, [&](int64_t begin, int64_t end, Arena& own) {
    const int64_t first = begin * block_rows;
    RowReader<float> grads(job.grad, first, own), xs(job.x, first, own);
    RowReader<float> residuals(adds ? job.residual : job.x, first, own);
    RowReader<float> passing(adds ? job.grad_sum : job.x, first, own);
    const RowWriter writer(job.grad_x, columns, streaming, own);
    float* normed = take<float>(own, columns);
    for (int64_t block = begin; block < end; ++block) {
      float *to_weight = weight_sums.start(block), *to_bias = bias_sums.start(block);
      for (int64_t row = block * block_rows; row < smaller(rows, (block + 1) * block_rows); ++row) {
        float factor = 0;
        if (normalizes) {
          const float* x = xs.next();
          if (adds) add_rounded(x, residuals.next(), job.x.dtype, normed, columns), x = normed;
          const float* upcoming = xs.upcoming();
          factor = job.centred ? layer.apply(x, upcoming, normed) : rms.apply(x, nullptr, normed, false, upcoming);
        }
        const Row values{columns, grads.next(), gains, normed};
        if (sums) values.add_to(to_weight, to_bias);
        if (job.grad_x.name)
          values.write(writer, row, job.centred, factor, adds ? passing.next() : nullptr, grads.upcoming());
      }
    }
  });
  weight_sums.finish();
  bias_sums.finish();
}

}  // namespace kc
