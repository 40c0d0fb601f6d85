// targets: avx2 avx512_vnni
//
// int8 by int8, with a scale and a zero per row of a and per column of b. These come out of the sum over k:
//   sum (a - za)(b - zb) = sum ab - zb sum a - za sum b + K za zb
// so the inner loop is an exact integer dot product, and the rest is done in double.
#include "kernels/kernel.h"

namespace kc {
namespace {

constexpr int kStep = sizeof(DotRight);  // values of k in one dot instruction
constexpr int kTileRows = kRegisters / 8, kTileColumns = 4;
constexpr int64_t kPanel = 64;           // columns of b in a task: one cache line of each of its rows
constexpr int64_t kRowBlock = 64;        // rows of a in a task
constexpr int64_t kExactDepth = 1 << 16;  // 255 * 128 * kExactDepth fits in an int32

// A scale or a zero for each row of a, or for each column of b.
struct Parameter {
  View view;
  int axis;
  double absent;

  double operator[](int64_t i) const {
    return view.name ? read_number(view.data + i * view.strides[axis], view.dtype) : absent;
  }
};

Parameter read_parameter(Call& call, const char* name, const View& matrix, int axis, double absent) {
  const View view = call.optional_tensor(name, kFloats | kF64 | kIntegers);
  if (!view.name) return {view, axis, absent};
  const int64_t shape[] = {axis == 0 ? matrix.shape[0] : 1, axis == 1 ? matrix.shape[1] : 1};
  return {call.broadcast(view, 2, shape), axis, absent};
}

struct Line {
  double scale, zero, sum;
};

struct Problem {
  View a, b;
  Parameter a_scale, a_zero, b_scale, b_zero;
  int64_t rows, depth, columns;
  int64_t pitch;  // of `left`: the depth, padded with zeros to whole steps
  DotLeft* left;  // a's rows, then a row of ones, whose product with b is b's column sums
  Line* row_lines;
  float* out;
};

void pack_row(const Problem& p, int64_t row) {
  const int64_t depth = p.depth, stride = p.a.strides[1];
  const auto* source = reinterpret_cast<const int8_t*>(p.a.data + row * p.a.strides[0]);
  DotLeft* __restrict target = p.left + row * p.pitch;
  int64_t sum = 0;
  const auto copy = [&](int64_t step) KC_INLINE {
    for (int64_t k = 0; k < depth; ++k) {
      sum += source[k * step];
      target[k] = static_cast<DotLeft>(source[k * step] + kDotBias);
    }
  };
  stride == 1 ? copy(1) : copy(stride);
  for (int64_t k = depth; k < p.pitch; ++k) target[k] = 0;
  p.row_lines[row] = {p.a_scale[row], p.a_zero[row], static_cast<double>(sum)};
}

void transpose_16x16(const char* source, int64_t source_pitch, char* target, int64_t target_pitch) {
  typedef char Bytes __attribute__((vector_size(16)));
  Bytes rows[16], next[16];
  for (int i = 0; i < 16; ++i) rows[i] = read_as<Bytes>(source + i * source_pitch);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < 8; ++i) {
      const Bytes a = rows[i], b = rows[i + 8];
      next[2 * i] = Bytes{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                          a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
      next[2 * i + 1] = Bytes{a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                              a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
    }
    for (int i = 0; i < 16; ++i) rows[i] = next[i];
  }
  for (int i = 0; i < 16; ++i) write_as(target + i * target_pitch, rows[i]);
}

// Copies `count` columns of b, so that each is contiguous. The target has room for both sizes rounded up to 16.
void copy_columns(const View& b, int64_t first, int64_t count, char* target, int64_t pitch) {
  const int64_t depth = b.shape[0], down = b.strides[0], across = b.strides[1];
  const char* source = b.data + first * across;
  // Each row is read once, into a block: rows a power of two apart would evict each other between four visits.
  char block[kPanel][kPanel] = {};
  for (int64_t k = 0; k < depth; k += kPanel) {
    const int64_t rows = smaller(kPanel, depth - k);
    for (int64_t i = 0; i < rows; ++i) {
      const char* row = source + (k + i) * down;
      if (across == 1 && count == kPanel)
        __builtin_memcpy(block[i], row, kPanel);
      else
        for (int64_t n = 0; n < count; ++n) block[i][n] = row[n * across];
    }
    for (int64_t n = 0; n < count; n += 16)
      for (int64_t i = 0; i < rows; i += 16) transpose_16x16(&block[i][n], kPanel, target + n * pitch + k + i, pitch);
  }
}

template <int Rows>
void dot_tile(const DotLeft* left, int64_t pitch, const char* const* columns, int64_t depth,
              int64_t (*totals)[kTileColumns]) {
  for (int64_t k = 0; k < depth;) {
    I32 sums[Rows][kTileColumns] = {};
    const auto step = [&](auto lanes) KC_INLINE {
#pragma GCC unroll 4
      for (int n = 0; n < kTileColumns; ++n) {
        const I32 right = expand(read_vector<DotRight>(columns[n] + k, lanes));
#pragma GCC unroll 4
        for (int m = 0; m < Rows; ++m) sums[m][n] = dot(sums[m][n], read_as<I32>(left + m * pitch + k), right);
      }
    };
    const int64_t end = smaller(depth, k + kExactDepth);
    for (; k + kStep <= end; k += kStep) step(Full{});
    if (k < end) step(Tail{static_cast<int>(end - k)});
    k = end;
#pragma GCC unroll 4
    for (int m = 0; m < Rows; ++m) {
#pragma GCC unroll 4
      for (int n = 0; n < kTileColumns; ++n) totals[m][n] += sum_lanes(sums[m][n]);
    }
  }
}

// The op as defined. Taking an infinite scale or zero out of the sum would change which results are NaN.
__attribute__((cold)) double by_definition(const Problem& p, int64_t row, const char* column, Line a, Line b) {
  double total = 0;
  for (int64_t k = 0; k < p.depth && total == total; ++k)
    total += (p.left[row * p.pitch + k] - kDotBias - a.zero) * a.scale *
             ((static_cast<int8_t>(column[k]) - b.zero) * b.scale);
  return total;
}

struct Panel {
  int64_t first = -1, count = 0;
  const char* columns[kPanel];  // the last is repeated to fill a tile
  Line lines[kPanel];
  char* copy = nullptr;
};

void load_panel(const Problem& p, int64_t first, Panel& panel, Arena& scratch) {
  panel.first = first;
  panel.count = smaller(kPanel, p.columns - first);
  const char* base = p.b.data + first * p.b.strides[1];
  int64_t pitch = p.b.strides[1];
  if (p.b.strides[0] != 1) {
    pitch = (ceil_div(p.depth, 64) | 1) * 64;  // an odd number of cache lines spreads columns over the cache's sets
    const int64_t room = smaller(kPanel, ceil_div(p.columns, 16) * 16);
    if (!panel.copy) panel.copy = static_cast<char*>(scratch.take(pitch, room));
    copy_columns(p.b, first, panel.count, panel.copy, pitch);
    base = panel.copy;
  }
  for (int64_t n = 0; n < kPanel; ++n) panel.columns[n] = base + smaller(n, panel.count - 1) * pitch;
  for (int64_t n = 0; n < panel.count; n += kTileColumns) {
    int64_t sums[1][kTileColumns] = {};
    dot_tile<1>(p.left + p.rows * p.pitch, p.pitch, panel.columns + n, p.depth, sums);
    for (int64_t j = n; j < smaller(n + kTileColumns, panel.count); ++j)
      panel.lines[j] = {p.b_scale[first + j], p.b_zero[first + j], static_cast<double>(sums[0][j - n])};
  }
}

template <int Rows>
void multiply_rows(const Problem& p, const Panel& panel, int64_t row) {
  for (int64_t n = 0; n < panel.count; n += kTileColumns) {
    int64_t totals[Rows][kTileColumns] = {};
    dot_tile<Rows>(p.left + row * p.pitch, p.pitch, panel.columns + n, p.depth, totals);
    for (int m = 0; m < Rows; ++m) {
      const Line a = p.row_lines[row + m];
      const double centred_sum = a.sum - p.depth * a.zero;
      for (int64_t j = n; j < smaller(n + kTileColumns, panel.count); ++j) {
        const Line b = panel.lines[j];
        double value = (totals[m][j - n] - (a.zero + kDotBias) * b.sum - b.zero * centred_sum) * (a.scale * b.scale);
        if (!__builtin_isfinite(value)) value = by_definition(p, row + m, panel.columns[j], a, b);
        p.out[(row + m) * p.columns + panel.first + j] = static_cast<float>(value);
      }
    }
  }
}

void multiply(const Problem& p) {
  parallel_for(p.rows, p.a.numel, [&](int64_t begin, int64_t end, Arena&) {
    for (int64_t row = begin; row < end; ++row) pack_row(p, row);
  });
  for (int64_t k = 0; k < p.pitch; ++k) p.left[p.rows * p.pitch + k] = k < p.depth;

  const int64_t blocks = ceil_div(p.rows, kRowBlock);
  const double work = (p.rows / 16.0 + 0.25) * p.depth * p.columns + 4.0 * p.rows * p.columns;
  parallel_for(ceil_div(p.columns, kPanel) * blocks, work, [&](int64_t begin, int64_t end, Arena& scratch) {
    Panel panel;
    for (int64_t task = begin; task < end; ++task) {
      if (task / blocks * kPanel != panel.first) load_panel(p, task / blocks * kPanel, panel, scratch);
      int64_t row = task % blocks * kRowBlock;
      const int64_t last = smaller(p.rows, row + kRowBlock);
      for (; row + kTileRows <= last; row += kTileRows) multiply_rows<kTileRows>(p, panel, row);
      for (; row < last; ++row) multiply_rows<1>(p, panel, row);
    }
  });
}

void quantized_matmul(Call& call) {
  Problem p;
  p.a = call.tensor("a", kI8);
  p.b = call.tensor("b", kI8);
  call.require_rank(p.a, 2, 2);
  call.require_rank(p.b, 2, 2);
  p.rows = p.a.shape[0];
  p.depth = p.a.shape[1];
  p.columns = p.b.shape[1];
  const int64_t b_shape[] = {p.depth, p.columns}, out_shape[] = {p.rows, p.columns};
  call.require_shape(p.b, 2, b_shape);
  p.a_scale = read_parameter(call, "a_scale", p.a, 0, 1);
  p.a_zero = read_parameter(call, "a_zero", p.a, 0, 0);
  p.b_scale = read_parameter(call, "b_scale", p.b, 1, 1);
  p.b_zero = read_parameter(call, "b_zero", p.b, 1, 0);
  const View out = call.output(kF32, 2, out_shape);
  if (!out.numel) return;
  p.out = reinterpret_cast<float*>(out.data);
  if (!p.depth) return static_cast<void>(__builtin_memset(p.out, 0, out.numel * sizeof(float)));
  const int64_t steps = ceil_div(p.depth, kStep);
  p.left = static_cast<DotLeft*>(call.scratch.take(steps, (p.rows + 1) * sizeof(I32)));
  p.pitch = steps * kStep;
  p.row_lines = take<Line>(call.scratch, p.rows);
  multiply(p);
}

}  // namespace

KC_KERNEL("quantized_matmul", "a, b, *, a_scale=None, a_zero=None, b_scale=None, b_zero=None", quantized_matmul);

}  // namespace kc
