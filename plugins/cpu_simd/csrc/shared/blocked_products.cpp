// The products of kernels/matmul/blocked.h.
#include "kernels/matmul/blocked.h"
#include "kernels/matmul/floats.h"
#include "simd/columns.h"

namespace kc {
namespace {

using namespace matmul;

// With AVX-512, 6 rows of 4 vectors are 12% faster than 8 of 2 on Ice Lake: they take fewer broadcasts.
constexpr int kTileRows = kLanes == 16 ? 6 : kFloatRows, kTileColumns = kLanes == 16 ? 2 * kPanel : kPanel;
constexpr int64_t kDepth = 384;  // terms that are summed in one chain
// Floats of the right-hand side that are unpacked at once. CPUs with AVX-512 have a larger second cache.
constexpr int64_t kBlock = (kLanes == 16 ? 256 : 128) * kDepth;
constexpr int64_t kWidest = 768, kTallest = 1024;  // of a task
constexpr int kGroup = 8 * kTileRows;              // rows of the left-hand side that are made ready at once
constexpr int64_t kPitch = kDepth + 16;

// A block of the right-hand side. Row p is its panel p, which holds kPanel columns for each term.
using Panels = Rows<float>;
using UnpackBlock = void (*)(const void* matrix, Range terms, Range columns, Panels panels);

template <class T>
void copy_to_panels(const char* source, int64_t count, int64_t stride, Panels panels) {
  int64_t p = 0;
  for (; stride == sizeof(T) && (p + 1) * kPanel <= count; ++p) {
    KC_UNROLL for (int i = 0; i < kPanel; i += kLanes)
      store(panels[p] + i, load(reinterpret_cast<const T*>(source) + p * kPanel + i));
  }
  for (; p * kPanel < count; ++p) {
    __builtin_memset(panels[p], 0, kPanel * sizeof(float));
    read_floats<T>(source + p * kPanel * stride, smaller(kPanel, count - p * kPanel), stride, panels[p]);
  }
}

KC_INLINE inline void prefetch_run(const char* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) prefetch(start, i);
}

void unpack_rows(const void* matrix, Range terms, Range columns, Panels panels) {
  const RowList& rows = *static_cast<const RowList*>(matrix);
  const int64_t offset = columns.begin * rows.itemsize;
  with_float_type(rows.dtype, [&](auto element) {
    for (int64_t k = terms.begin; k < terms.end; ++k, panels.data += kPanel) {
      prefetch_run(rows.at[smaller(k + 4, rows.count - 1)] + offset, columns.size() * sizeof element);
      copy_to_panels<decltype(element)>(rows.at[k] + offset, columns.size(), sizeof element, panels);
    }
  });
}

// The columns are the weight's outputs, here and in unpack_by_outputs.
template <class T>
void unpack_elements(const Weight& weight, Range terms, Range columns, Panels panels) {
  constexpr int kStep = Columns<T>::kCount;
  const int64_t down = weight.input_stride, across = weight.output_stride;
  const char* source = weight.data + columns.begin * across + terms.begin * down;
  const int64_t transposed = down == sizeof(T) ? terms.size() / kStep * kStep : 0;
  for (int64_t n = 0; transposed && n < round_up(columns.size(), kPanel); n += kLanes) {
    const int64_t first = smaller(n, columns.size() - 1);
    FewerRows<kLanes> rows(source + first * across, across, columns.size() - first);
    const int64_t ahead = columns.begin + n + 2 * kLanes <= weight.outputs ? kLanes * across : 0;
    float* target = panels[n / kPanel] + n % kPanel;
    for (int64_t k = 0; k < transposed; k += kStep, rows.advance(kStep * sizeof(T))) {
      if (k * sizeof(T) % 64 == 0) {
        KC_UNROLL for (int row = 0; row < kLanes; ++row) prefetch(rows[row], ahead);
      }
      Columns<T> read;
      read.read([&](int row) KC_INLINE { return rows[row]; });
      KC_UNROLL for (int i = 0; i < kStep; ++i) store(target + (k + i) * kPanel, read[i]);
    }
  }
  for (int64_t k = transposed; k < terms.size(); ++k) {
    if (across == sizeof(T) && terms.begin + k + 4 < weight.inputs)
      prefetch_run(source + (k + 4) * down, columns.size() * sizeof(T));
    copy_to_panels<T>(source + k * down, columns.size(), across, panels.from(0, k * kPanel));
  }
}

void unpack_by_outputs(const void* matrix, Range terms, Range columns, Panels panels) {
  const Weight& weight = *static_cast<const Weight*>(matrix);
  if (!weight.bits)
    return with_float_type(weight.dtype, [&](auto element) {
      unpack_elements<decltype(element)>(weight, terms, columns, panels);
    });
  for (int64_t n = 0; n < columns.size(); n += kPanel)
    (weight.bits == 8 ? unpack_codes<8> : unpack_codes<4>)(weight, columns.begin + n, terms, panels[n / kPanel]);
}

// Eight inputs of one output share a scale. Each lane masks its own code where it lies in the word, so that nothing is
// transposed. `outputs` lie in one tile, and go kPanel floats apart.
template <int Bits>
void dequantize_inputs(const Weight& weight, Range outputs, Range inputs, Panels panels) {
  typedef uint32_t Words __attribute__((vector_size(32)));
  typedef int32_t Levels __attribute__((vector_size(32)));
  typedef float Values __attribute__((vector_size(32)));
  const Words shifts = Bits == 8 ? Words{0, 8, 16, 24, 0, 8, 16, 24} : Words{0, 8, 16, 24, 4, 12, 20, 28};
  const Words units = (Words{} + 1) << shifts, masks = units * ((1 << Bits) - 1), offsets = units << (Bits - 1);
  const Words second = Bits == 8 ? masks & Words{0, 0, 0, 0, ~0u, ~0u, ~0u, ~0u} : Words{};
  const Values inverses = 1.f / __builtin_convertvector((Levels)units, Values);
  const int64_t lane = outputs.begin % kTile, count = outputs.size();
  const Codes tile(weight, outputs.begin - lane);
  alignas(64) float scales[kTile];
  for (int64_t k = inputs.begin, group_end = 0; k < inputs.end; k += 8) {
    if (k >= group_end) {
      const int64_t group = k / weight.group_size;
      convert(tile.scales + group * kTile, scales, kTile);
      prefetch(tile.scales, group * kTile + tile.next_scales);
      group_end = (group + 1) * weight.group_size;
    }
    const char* words = tile.codes + k * Bits / 32 * kWordBytes + lane * 4;
    prefetch_run(words + tile.next_codes, Bits / 4 * kWordBytes);
    float* target = panels[(k - inputs.begin) / kPanel] + k % kPanel;
#pragma GCC unroll 4
    for (int64_t n = 0; n < count; ++n) {
      Words codes = read_as<uint32_t>(words + 4 * n) & (masks ^ second);
      if (Bits == 8) codes |= read_as<uint32_t>(words + kWordBytes + 4 * n) & second;
      const Values values = __builtin_convertvector((Levels)(codes - offsets), Values) * inverses * scales[lane + n];
      __builtin_memcpy(target + n * kPanel, &values, sizeof values);
    }
  }
}

// The columns are a quantized weight's inputs.
void unpack_by_inputs(const void* matrix, Range terms, Range columns, Panels panels) {
  const Weight& weight = *static_cast<const Weight*>(matrix);
  if (columns.size() % kPanel)
    __builtin_memset(panels[columns.size() / kPanel], 0, terms.size() * kPanel * sizeof(float));
  for (int64_t n = terms.begin; n < terms.end; n += kTile, panels.data += kTile * kPanel)
    (weight.bits == 8 ? dequantize_inputs<8> : dequantize_inputs<4>)(weight, {n, smaller(n + kTile, terms.end)},
                                                                     columns, panels);
}

// For each row of a group: its terms, what its sums start from, and where they go. The last tile is filled up.
struct Group {
  const float* terms[kGroup];
  int64_t step;  // from one term to the next
  const float* starts[kGroup];
  float* sums[kGroup];
};

// V vectors of columns, from one that begins a panel.
template <int V>
KC_INLINE inline void multiply_tile(const Group& group, int row, int64_t column, int64_t depth, Panels panels,
                                    float scale, bool started) {
  const float* terms[kTileRows];
  KC_UNROLL for (int r = 0; r < kTileRows; ++r) terms[r] = group.terms[row + r];
  const int64_t step = group.step;
  F32 totals[kTileRows][V] = {};
  const float *panel = panels[column / kPanel], *end = panel + depth * kPanel;
#pragma GCC unroll 4
  for (int64_t k = 0; panel != end; k += step, panel += kPanel) {
    for_each_register<kTileRows, V>([&](int r, int v) KC_INLINE {
      const F32 values = load(panel + v / kVectors * panels.pitch + v % kVectors * kLanes);
      totals[r][v] = mul_add(splat(read_as<float>(terms[r] + k)), values, totals[r][v]);
    });
  }
  if (scale != 1) for_each_register<kTileRows, V>([&](int r, int v) KC_INLINE { totals[r][v] *= scale; });
  if (started) {
    for_each_register<kTileRows, V>([&](int r, int v) KC_INLINE {
      totals[r][v] += load(group.starts[row + r] + column + v * kLanes);
    });
  }
  KC_UNROLL for (int r = 0; r < kTileRows; ++r) {
    float* target = group.sums[row + r] + column;
    KC_UNROLL for (int v = 0; v < V; ++v) store(target + v * kLanes, totals[r][v]);
  }
}

__attribute__((noinline)) void multiply_tiles(const Group& group, int row, int64_t columns, int64_t depth,
                                              Panels panels, float scale, bool started) {
  for (int64_t column = 0; column < columns; column += kTileColumns) {
    with_count<kTileColumns / kLanes>((columns - column) / kLanes, [&](auto vectors) KC_INLINE {
      multiply_tile<decltype(vectors)::value>(group, row, column, depth, panels, scale, started);
    });
  }
}

void read_run(const RowList& rows, int64_t row, Range columns, float* target) {
  with_float_type(rows.dtype, [&](auto element) {
    convert(reinterpret_cast<const decltype(element)*>(rows.at[row]) + columns.begin, target, columns.size());
  });
}

// Float32 is read in place.
void find_rows(const RowList& a, Range rows, Range terms, float* staged, Group& group) {
  group.step = 1;
  for (int64_t r = 0; r < kGroup; ++r) {
    if (a.dtype == kF32) {
      group.terms[r] = reinterpret_cast<const float*>(a.at[smaller(rows.begin + r, rows.end - 1)]) + terms.begin;
    } else {
      if (r < rows.size()) read_run(a, rows.begin + r, terms, staged + r * kPitch);
      group.terms[r] = staged + smaller(r, rows.size() - 1) * kPitch;
    }
  }
}

// The same for the rows of a.T. Each tile's terms are put together, by copies that overlap.
void find_columns(const RowList& a, Range rows, Range terms, float* staged, Group& group) {
  static_assert(kTileRows <= 8);
  constexpr int64_t kTilePitch = kTileRows * kDepth + 16;
  const int64_t tiles = ceil_div(rows.size(), kTileRows);
  const bool in_place = a.dtype == kF32 && rows.begin + (tiles - 1) * kTileRows + 8 <= a.width;
  float copies[16][kGroup + 8] = {};
  for (int64_t first = 0; first < terms.size(); first += 16) {
    const int64_t count = smaller(16, terms.size() - first);
    const float* sources[16];
    for (int64_t i = 0, k = terms.begin + first; i < count; ++i, ++k) {
      prefetch_run(a.at[smaller(k + 16, a.count - 1)] + rows.begin * a.itemsize, rows.size() * a.itemsize);
      if (!in_place) read_run(a, k, rows, copies[i]);
      sources[i] = in_place ? reinterpret_cast<const float*>(a.at[k]) + rows.begin : copies[i];
    }
    for (int64_t t = 0; t < tiles; ++t) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        __builtin_memcpy(staged + t * kTilePitch + (first + i) * kTileRows, sources[i] + t * kTileRows, 32);
    }
  }
  group.step = kTileRows;
  for (int r = 0; r < kGroup; ++r)
    group.terms[r] = staged + smaller(r / kTileRows, tiles - 1) * kTilePitch + r % kTileRows;
}

struct Product {
  const RowList& a;
  decltype(&find_rows) find;
  const void* b;
  UnpackBlock unpack;
  int64_t depth;
  const Destination& out;

  int64_t chain() const { return depth ? round_up(ceil_div(depth, ceil_div(depth, kDepth)), 16) : 16; }

  void multiply(Range rows, Range columns) const {
    Arena scratch;
    const int64_t length = chain(), padded = round_up(columns.size(), kLanes);
    const Panels panels = take_rows<float>(scratch, ceil_div(padded, kPanel), length * kPanel);
    float* staged = take<float>(scratch, kGroup * kPitch);
    float *bias = take<float>(scratch, padded), *spare = take<float>(scratch, padded);
    __builtin_memset(bias, 0, padded * sizeof(float));
    __builtin_memset(spare, 0, padded * sizeof(float));
    if (out.bias) convert(out.bias + columns.begin, bias, columns.size());
    const bool in_place = out.rows.dtype == kF32 && padded == columns.size(), one_chain = depth <= length;
    const Rows<float> sums = take_rows<float>(scratch, in_place ? 0 : one_chain ? kGroup : rows.size(), padded);

    for (int64_t k = 0; k == 0 || k < depth; k += length) {
      const Range terms = {k, smaller(k + length, depth)};
      if (depth) unpack(b, terms, columns, panels);
      for (int64_t first = rows.begin; first < rows.end; first += kGroup) {
        const Range these = {first, smaller(first + kGroup, rows.end)};
        Group group;
        find(a, these, terms, staged, group);
        for (int r = 0; r < kGroup; ++r) {
          group.sums[r] = r >= these.size() ? spare
                          : in_place        ? reinterpret_cast<float*>(out.rows.at[first + r]) + columns.begin
                                            : sums[one_chain ? r : first + r - rows.begin];
          group.starts[r] = k || out.start ? group.sums[r] : bias;
          if (k || !out.start || r >= these.size()) continue;
          if (in_place && out.start->dtype == kF32) {
            group.starts[r] = reinterpret_cast<const float*>(out.start->at[first + r]) + columns.begin;
          } else {
            __builtin_memset(group.sums[r] + padded - kLanes, 0, kLanes * sizeof(float));
            read_run(*out.start, first + r, columns, group.sums[r]);
          }
        }
        for (int r = 0; r < these.size(); r += kTileRows)
          multiply_tiles(group, r, padded, terms.size(), panels, out.scale, k || out.start || out.bias);
        for (int r = 0; !in_place && terms.end == depth && r < these.size(); ++r)
          write_floats(group.sums[r], out.rows, first + r, columns);
      }
    }
  }

  // Threads take ever narrower tasks in turn, so that they end together. Each cut of the rows unpacks the right-hand
  // side again, which costs more than reading the left-hand side again does, unless there are only a few terms.
  void run() const {
    const int64_t rows = out.rows.count, columns = out.rows.width;
    if (!rows || !columns) return;
    const double work = (rows / 4.0 + 1) * columns * depth + 1.0 * rows * columns;
    const int64_t tiles = ceil_div(rows, kTileRows), across = ceil_div(columns, kTileColumns);
    const int64_t threads = threads_for(work), most = smaller(kWidest, kBlock / chain()) / kTileColumns;
    const int64_t narrowest = (find == find_rows && rows > kGroup ? 3 : 6) * kPanel;
    const int64_t least = threads == 1 || depth <= 64 ? most : ceil_div(narrowest, kTileColumns);
    const int64_t wanted = threads == 1 ? 1 : ceil_div(2 * threads, ceil_div(across, least));
    const int64_t down = max_of(ceil_div(rows, kTallest), smaller(wanted, ceil_div(rows, kGroup))), all = down * across;
    int64_t taken = 0;
    parallel_for(threads, work, [&](int64_t, int64_t, Arena&) {
      for (int64_t at; (at = __atomic_load_n(&taken, __ATOMIC_RELAXED)) < all;) {
        const int64_t i = at / across, first = at % across, left = across - first;
        const int64_t count = ceil_div(left, ceil_div(left, smaller(most, max_of(least, (all - at) / (2 * threads)))));
        if (__atomic_compare_exchange_n(&taken, &at, at + count, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          multiply({tiles * i / down * kTileRows, smaller(tiles * (i + 1) / down * kTileRows, rows)},
                   {first * kTileColumns, smaller((first + count) * kTileColumns, columns)});
      }
    });
  }
};

}  // namespace

void KC_TARGET::times_transposed_weight(const RowList& a, const Weight& weight, const Destination& out) {
  Product{a, find_rows, &weight, unpack_by_outputs, weight.inputs, out}.run();
}

void KC_TARGET::times_weight(const RowList& a, const Weight& weight, const Destination& out) {
  if (weight.bits) return Product{a, find_rows, &weight, unpack_by_inputs, weight.outputs, out}.run();
  Weight transposed = weight;
  transposed.outputs = weight.inputs, transposed.output_stride = weight.input_stride;
  transposed.inputs = weight.outputs, transposed.input_stride = weight.output_stride;
  times_transposed_weight(a, transposed, out);
}

void KC_TARGET::transposed_times(const RowList& a, const RowList& b, const Destination& out) {
  Product{a, find_columns, &b, unpack_rows, a.count, out}.run();
}

void KC_TARGET::read_weight_row(const Weight& weight, int64_t output, float* target) {
  if (weight.bits) return unpack_by_inputs(&weight, {output, output + 1}, {0, weight.inputs}, {target, kPanel});
  with_float_type(weight.dtype, [&](auto element) {
    read_floats<decltype(element)>(weight.data + output * weight.output_stride, weight.inputs, weight.input_stride,
                                   target);
  });
}

}  // namespace kc
