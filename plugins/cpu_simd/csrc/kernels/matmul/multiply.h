// x @ weight.T, for kernels to build on. In namespace matmul:
//
//   const Weight weight = read_weight(call, "weight");
//   Input input(call.scratch, rows, quantize_input, weight);  // or several weights of one width
//   input.set_row(row, floats);                               // for each row, from any thread
//   multiply(weight, input, {0, rows}, {0, weight.outputs}, {out, pitch});
//
// multiply and multiply_blocks run on the calling thread. parallel_multiply spreads one product over the threads.
#pragma once

#include "kernels/matmul/dots.h"
#include "kernels/matmul/products.h"

namespace kc {
namespace {
namespace matmul {

constexpr int kInputPart = 32;  // a multiple of every block's length, and of kPanel

// Rows in the form that their weights multiply fastest: rounded to int8 if that is allowed, the target has integer dot
// products and the weights are quantized alike; otherwise float32.
class Input {
 public:
  template <class... More>
  Input(Arena& arena, int64_t rows, bool may_round, const Weight& weight, const More&... more) : width_(weight.inputs) {
#ifdef KC_HAS_DOT
    length_ = rounding_length(weight);
    if (may_round && ((more.bits == weight.bits && rounding_length(more) == length_) && ...)) bits_ = weight.bits;
    if (bits_) {
      bytes_ = bits_ == 8 ? block_bytes<8>(length_) : block_bytes<4>(length_);
      blocks_ = take_rows<char>(arena, rows, ceil_div(width_, length_) * bytes_);
      return;
    }
#else
    static_cast<void>(may_round), (static_cast<void>(more), ...);
#endif
    floats_ = take_rows<float>(arena, rows, width_);
  }

  void set_row(int64_t row, const float* values) const { set_part(row, 0, width_, values); }

  // The part starts at a multiple of kInputPart, and ends at one or with the row.
  void set_part(int64_t row, int64_t first, int64_t count, const float* values) const {
#ifdef KC_HAS_DOT
    if (bits_) return KC_TARGET::round_input(bits_, values, count, length_, blocks_[row] + first / length_ * bytes_);
#endif
    // Loops read up to the end of the last cache line.
    float* target = floats_[row] + first;
    if (count % 16) __builtin_memset(target + count / 16 * 16, 0, 64);
    convert(values, target, count);
  }

  bool rounded() const { return bits_; }
  Rows<const float> floats(int64_t row) const { return {floats_[row], floats_.pitch}; }
  Rows<const char> blocks(int64_t row) const { return {blocks_[row], blocks_.pitch}; }

 private:
  int64_t width_;
  int bits_ = 0, length_ = 0, bytes_ = 0;  // the last two are a block's
  Rows<float> floats_ = {};
  Rows<char> blocks_ = {};
};

// Writes the product of `rows` and `outputs` to out[0][0] onward. `outputs.begin` is a multiple of kTile, and ranges of
// whole kPanels waste nothing. `input` was made for this weight.
inline void multiply(const Weight& weight, const Input& input, Range rows, Range outputs, Rows<float> out) {
  if (rows.size() <= 0 || outputs.size() <= 0) return;
  if (!weight.inputs) {
    for (int64_t r = 0; r < rows.size(); ++r) __builtin_memset(out[r], 0, outputs.size() * sizeof(float));
    return;
  }
#ifdef KC_HAS_DOT
  if (input.rounded()) return KC_TARGET::multiply_rounded(weight, input.blocks(rows.begin), rows.size(), outputs, out);
  if (weight.dtype == kI8) return KC_TARGET::multiply_int8(weight, input.floats(rows.begin), rows.size(), outputs, out);
#endif
  const auto product = weight.bits ? KC_FLOAT_TARGET::multiply_codes : KC_FLOAT_TARGET::multiply_dense;
  product(weight, input.floats(rows.begin), rows.size(), outputs, out);
}

// The same, a block at a time: calls finish(row, first output, count, float* sums) for each run of a row's outputs.
template <class Finish>
void multiply_blocks(const Weight& weight, const Input& input, Range rows, Range outputs, Arena& scratch,
                     const Finish& finish) {
  if (rows.size() <= 0 || outputs.size() <= 0) return;
  constexpr int64_t kMostSums = 128 * kRowBlock;
  const int64_t height = smaller(rows.size(), kRowBlock);
  const int64_t width = smaller(outputs.size(), smaller(4096, kMostSums / height / kPanel * kPanel));
  const Rows<float> sums = take_rows<float>(scratch, height, width);
  for (int64_t row = rows.begin; row < rows.end; row += height) {
    const Range these = {row, smaller(row + height, rows.end)};
    for (int64_t first = outputs.begin; first < outputs.end; first += width) {
      const int64_t count = smaller(width, outputs.end - first);
      multiply(weight, input, these, {first, first + count}, sums);
      for (int64_t r = 0; r < these.size(); ++r) finish(row + r, first, count, sums[r]);
    }
  }
}

// A product's cost, as parallel_for wants it.
inline double product_work(const Weight& weight, int64_t rows) {
  return (rows / 4.0 + 0.75) * weight.inputs * weight.outputs + 1.0 * rows * weight.outputs;
}

// Calls body(rows, outputs, scratch) from every thread, on pieces that cover a product. With few rows each thread
// streams one share of the weight. With many they take small pieces in turn, so that a slow core holds nobody up.
// A piece's outputs start at a multiple of `Unit`.
template <int Unit = kPanel, class Body>
void parallel_pieces(int64_t rows, int64_t outputs, double work, const Body& body) {
  if (!rows) return;
  const int64_t height = round_up(ceil_div(rows, ceil_div(rows, kRowBlock)), 4), panels = ceil_div(outputs, Unit);
  const int64_t tasks = ceil_div(rows, height) * panels;
  int64_t taken = 0;
  parallel_for(tasks, work, [&](int64_t task, int64_t end, Arena&) {
    const int64_t share = end - task, bite = smaller(share, round_up(ceil_div(share, 12), 64 / Unit));
    const bool in_turn = rows > 16 && share < tasks;
    do {
      if (in_turn) end = smaller(tasks, (task = __atomic_fetch_add(&taken, bite, __ATOMIC_RELAXED)) + bite);
      while (task < end) {
        const int64_t row = task / panels * height, first = task % panels, count = smaller(end - task, panels - first);
        Arena scratch;
        body(Range{row, smaller(row + height, rows)}, Range{first * Unit, smaller((first + count) * Unit, outputs)},
             scratch);
        task += count;
      }
    } while (in_turn && end < tasks);
  });
}

// multiply_blocks on rows [0, rows) and every output, threaded.
template <class Finish>
void parallel_multiply(const Weight& weight, const Input& input, int64_t rows, const Finish& finish) {
  parallel_pieces(rows, weight.outputs, product_work(weight, rows), [&](Range these, Range outputs, Arena& scratch) {
    multiply_blocks(weight, input, these, outputs, scratch, finish);
  });
}

// Rows to prepare at once, so that the copy of a long input stays small.
inline int64_t rows_per_pass(int64_t rows, int64_t width) {
  constexpr int64_t kMostElements = 1 << 20;
  const int64_t most = width < kMostElements / (2 * kRowBlock) ? kMostElements / (width + 16) : 2 * kRowBlock;
  return rows <= most ? rows : ceil_div(rows, ceil_div(rows, most));
}

}  // namespace matmul
}  // namespace
}  // namespace kc
